"""The optimizer of every network: Muon for the inner kernels, where it needs far fewer steps, and AdamW for the rest.

`torch.optim.Muon` takes only matrices, one at a time, and always computes in bfloat16, which is ten times slower on a
CPU without instructions for it. A CUDA graph could not change its learning rate either.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

_MOMENTUM = 0.9
_WEIGHT_DECAY = 0.05
_MAX_GRADIENT_NORM = 2.0
_NEWTON_SCHULZ_STEP_COUNT = 4


class Optimizer:
    """Args:
    kernels: The weights that Muon updates.
    others: Each weight that AdamW updates, with a factor for its learning rate.
    dtype: The precision in which Muon orthogonalizes.
    loss_scale: Multiplies the loss, to keep its gradients within the range of half precision.
    """

    def __init__(
        self,
        kernels: Sequence[Tensor],
        others: Sequence[tuple[Tensor, float]],
        dtype: torch.dtype,
        loss_scale: float = 1.0,
    ) -> None:
        self._loss_scale = loss_scale
        self.weights = [*kernels, *(weight for weight, _ in others)]
        self._dtype = dtype
        device = self.weights[0].device
        self._learning_rate = torch.zeros((), dtype=torch.float32, device=device)
        self._kernel_groups: dict[torch.Size, list[Tensor]] = defaultdict(list)
        for kernel in kernels:
            self._kernel_groups[kernel.shape].append(kernel)
        self._momenta = {shape: torch.zeros_like(torch.stack(group)) for shape, group in self._kernel_groups.items()}

        groups: dict[tuple[float, float], list[Tensor]] = defaultdict(list)
        for weight, factor in others:
            groups[factor, _WEIGHT_DECAY * (weight.ndim > 1) / factor].append(weight)
        parameters = [
            {"params": group, "lr": self._learning_rate.clone(), "factor": factor, "weight_decay": decay}
            for (factor, decay), group in groups.items()
        ]
        is_cuda = device.type == "cuda"
        self._adamw = torch.optim.AdamW(parameters, betas=(_MOMENTUM, 0.99), eps=1e-10, capturable=is_cuda)
        for weight, _ in others:  # Allocated now, so that a checkpoint can be copied into them.
            moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
            self._adamw.state[weight] = {"step": self._learning_rate.clone(), **moments}

    def get_state(self) -> list[Tensor]:
        """Return the tensors that a checkpoint must restore."""
        moments = (tensor for state in self._adamw.state.values() for tensor in state.values())
        return [*self._momenta.values(), *moments]

    def get_step_count(self) -> int:
        return int(next(iter(self._adamw.state.values()))["step"])

    def set_learning_rate(self, learning_rate: float) -> None:
        self._learning_rate.fill_(learning_rate)
        for group in self._adamw.param_groups:
            group["lr"].fill_(learning_rate * group["factor"])

    def minimize_loss(self, loss: Tensor) -> None:
        """Take one step. It never waits for the device, so a CUDA graph can capture it."""
        gradients = torch.autograd.grad(self._loss_scale * loss, self.weights)
        with torch.no_grad():
            for weight, gradient in zip(self.weights, gradients, strict=True):
                weight.grad = gradient.nan_to_num(0, 0, 0) / self._loss_scale
            torch.nn.utils.clip_grad_norm_(self.weights, _MAX_GRADIENT_NORM)
            self._adamw.step()
            for shape, group in self._kernel_groups.items():
                gradient = torch.stack([kernel.grad for kernel in group if kernel.grad is not None])
                momentum = self._momenta[shape].lerp_(gradient, 1 - _MOMENTUM)
                updates = _orthogonalize_updates(gradient.lerp(momentum, _MOMENTUM), self._dtype)
                for kernel, update in zip(group, updates, strict=True):
                    kernel.addcmul_(update.add(kernel, alpha=_WEIGHT_DECAY), self._learning_rate, value=-1)


def _orthogonalize_updates(updates: Tensor, dtype: torch.dtype) -> Tensor:
    """Move the singular values of `(batch, outputs, ...)` updates towards one, and scale them to the size of Adam's."""
    matrices = updates.flatten(2)
    matrices = (matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)).to(dtype)
    for _ in range(_NEWTON_SCHULZ_STEP_COUNT):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=3.4445)
    return matrices.float().view(updates.shape) * (0.2 * max(matrices.shape[1:]) ** 0.5)
