"""Training the recurrent network inside its own solver.

Each optimizer step unrolls a few passes. A batch's state is kept and resumed in later steps, so that the network also
learns to stay near its answer.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ampkit.backend.types import Array, NamedArrays
from ampkit.priors.imaging.network import Network
from ampkit.priors.imaging.pass_state import (
    LinearResponse,
    PassContext,
    PassState,
    compute_image_mean,
    create_initial_state,
)
from ampkit.priors.imaging.recurrence import apply_network
from ampkit.priors.imaging.training.images import ImageSource
from ampkit.priors.imaging.training.operators import OperatorGroup, build_groups, get_layout
from ampkit.priors.imaging.training.problems import KINDS, BatchLayout, draw_batch
from ampkit.priors.imaging.training.task import Batch, ImageTask, TrainingData, compute_variance_loss
from ampkit.priors.torch_backend import TorchBackend
from ampkit.priors.trainer import get_device
from ampkit.priors.unet import BackendArray

_PASS_WEIGHTS = (0.12, 0.26, 0.62)
_RESUME_PROBABILITIES = (1.0, 0.35, 0.3, 0.0)  # After each of a batch's steps. More passes cost fresh problems.
_MIN_QUEUED_BATCHES = 7  # Steps between two visits to a batch, so that the network cannot memorise it.
_VALIDATION_PASS_COUNTS = 3, 6, 9
_FORWARD_ITERATION_COUNT = 16  # Of conjugate gradients.
_BACKWARD_ITERATION_COUNT = 8
_MSE_FLOOR = 8e-5  # Keeps nearly exact recoveries from dominating the logarithmic loss.
# A CPU learns fastest from small images, and the larger ones calibrate it. A CUDA graph has one layout.
_CPU_LAYOUTS = (*[BatchLayout(64, 4, 3, 0, 1)] * 5, BatchLayout(64, 3, 2, 1, 1), BatchLayout(128, 2, 1, 0, 1))
_GPU_LAYOUTS = (BatchLayout(128, 20, 10, 1, 4),)

type _StepFunction = Callable[[Batch], Batch]


class _MaskedNetwork(Network):
    """Skips the planes that are not in use. A CUDA graph needs static shapes, so there it evaluates a fixed number."""

    def __init__(self, weights: Batch, backend: TorchBackend, batch: Batch) -> None:
        super().__init__(weights, backend)
        is_used = batch["plane_mask"].flatten()
        count = get_layout(batch).max_plane_count if is_used.is_cuda else int(is_used.sum())
        self._indices = is_used.argsort(descending=True, stable=True)[:count]

    def evaluate(self, inputs: list[BackendArray], embedding: BackendArray) -> BackendArray:
        outputs = super().evaluate([values[self._indices] for values in inputs], embedding[self._indices])
        return outputs.new_zeros(len(embedding), *outputs.shape[1:]).index_copy(0, self._indices, outputs)


class LinearStep(torch.autograd.Function):
    """The Gaussian posterior's response, with implicit gradients."""

    @staticmethod
    def forward(context: Any, mean: Tensor, log_gain: Tensor, groups: list[OperatorGroup]) -> tuple[Tensor, ...]:
        responses = []
        for index, group in enumerate(groups):
            residual = group.batch[f"y{index}"] - group.apply(mean[group.rows])
            stacked = torch.stack([residual, group.batch[f"measured_probe{index}"]])
            correction, probe = group.solve_regularized(stacked, log_gain[group.rows].exp(), _FORWARD_ITERATION_COUNT)
            count = group.batch["measurement_count"][group.rows]
            residuals = residual, residual - group.apply(correction)
            responses.append((correction, probe, *(group.sum_per_problem(r.abs() ** 2) / count for r in residuals)))
        correction, *statistics = (torch.cat(parts) for parts in zip(*responses, strict=True))
        context.groups = groups
        context.save_for_backward(correction, log_gain)
        context.mark_non_differentiable(*statistics)
        return correction, *statistics

    @staticmethod
    def backward(context: Any, gradient: Tensor, *_: Tensor) -> tuple[Tensor, Tensor, None]:
        correction, log_gain = context.saved_tensors
        # Normalised, as the squares of a mean loss's gradient would underflow in conjugate gradients.
        scale = gradient.abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-20)
        parts = []
        for group in context.groups:
            measured = group.apply((gradient / scale)[group.rows])
            parts.append(group.solve_regularized(measured, log_gain[group.rows].exp(), _BACKWARD_ITERATION_COUNT))
        observed = scale * torch.cat(parts)
        return -observed, ((gradient - observed) * correction).sum((1, 2, 3), keepdim=True), None


def _compute_loss(state: PassState, context: PassContext, signal: Tensor, noise_std: Tensor) -> Tensor:
    """Log MSE for the mean, Gaussian negative log-likelihood for the variance, and log error for the noise level."""
    squared_error = (state.mean - signal) ** 2
    mse = compute_image_mean(squared_error, context)
    floor = 0.003 * mse.detach() + 1e-9
    noise_error = 0.5 * torch.log((state.noise_std**2 + floor) / (noise_std**2 + floor))
    noise_loss = functional.smooth_l1_loss(noise_error, torch.zeros_like(noise_error), beta=0.2)
    variance_loss = compute_variance_loss(squared_error, state.variance, partial(compute_image_mean, context=context))
    return torch.log(mse + _MSE_FLOOR).mean() + 0.07 * variance_loss.mean() + 0.1 * noise_loss


class RecurrentTask(ImageTask):
    """On a GPU the passes are compiled, and each step is one CUDA graph."""

    def __init__(self, weights: NamedArrays, data: TrainingData) -> None:
        super().__init__(weights, data)
        self._queue: deque[tuple[int, Batch]] = deque()
        self._rng = np.random.default_rng(data.seed)
        self._run_step: _StepFunction | None = None

    def train_step(self, step: int) -> None:
        is_resumed = len(self._queue) >= _MIN_QUEUED_BATCHES
        visit_count, batch = self._queue.popleft() if is_resumed else (0, self.prepare_batch(self.get_next_batch(step)))
        if self._run_step is None:
            is_cuda = self.device.type == "cuda"
            self._run_step = self._capture_step(batch) if is_cuda else self._create_step(apply_network, _compute_loss)
        state = self._run_step(batch)
        if self._rng.random() < _RESUME_PROBABILITIES[visit_count]:
            self._queue.append((visit_count + 1, batch | {name: values.clone() for name, values in state.items()}))

    @torch.no_grad()
    def compute_validation_error(self) -> float:
        columns = defaultdict(list)
        for batch in map(self.prepare_batch, self.iterate_validation_batches()):
            context = _select_fields(PassContext, batch)
            state = _select_fields(PassState, batch)
            groups = build_groups(batch)
            network = _MaskedNetwork(self.weights, self.backend, batch)
            for pass_count in range(1, _VALIDATION_PASS_COUNTS[-1] + 1):
                state = apply_network(network, context, state, _run_linear_step(state, groups))
                mse = compute_image_mean((state.mean - batch["signal"]) ** 2, context)
                psnr = -10 * torch.log10(mse + _MSE_FLOOR)
                if pass_count in _VALIDATION_PASS_COUNTS:
                    columns[f"pass {pass_count}"].append(psnr)
            for index, kind in enumerate(KINDS):
                columns[kind].append(psnr[batch["kind"] == index])
            is_estimable = (batch["true_noise_std"] > 0.01) & (batch["known_noise_std"] < 0)
            columns["MSE / variance"].append(mse / compute_image_mean(state.variance, context))
            columns["noise / true"].append((state.noise_std / batch["true_noise_std"])[is_estimable])
        joined = {name: torch.cat(parts) for name, parts in columns.items()}
        self.figures = {name: float(x.median() if "/" in name else x.mean()) for name, x in joined.items() if len(x)}
        self.figures["PSNR"] = self.figures[f"pass {_VALIDATION_PASS_COUNTS[1]}"]
        return -self.figures["PSNR"]

    @torch.no_grad()
    def prepare_batch(self, raw: Batch) -> Batch:
        """Add the noisy measurements, the probe's, and the initial state."""
        plane_mask = (torch.arange(3, device=self.device).view(3, 1, 1) < raw["plane_count"]).float()
        batch = raw | {"plane_mask": plane_mask, "probe": raw["probe"] * plane_mask}
        signal = batch["signal"]
        parts = []
        for index, group in enumerate(build_groups(batch)):
            noise, count = group.get_unit_noise()
            noise_std = group.expand_per_problem(batch["true_noise_std"][group.rows])
            y = batch[f"y{index}"] = group.apply(signal[group.rows]) + noise_std * noise
            batch[f"measured_probe{index}"] = group.apply(batch["probe"][group.rows])
            normal_ones = group.apply_adjoint(group.apply(plane_mask.expand_as(signal)[group.rows]))
            parts.append((count, group.apply_adjoint(y), normal_ones))
        batch["measurement_count"], adjoint_y, normal_ones = (torch.cat(part) for part in zip(*parts, strict=True))
        batch["rate"] = batch["measurement_count"] / (batch["plane_count"] * signal.shape[-1] ** 2)
        state = create_initial_state(self.backend, _select_fields(PassContext, batch), adjoint_y, normal_ones)
        return {name: values.contiguous() for name, values in (batch | state._asdict()).items()}

    def _create_step(self, apply: Callable[..., PassState], compute_loss: Callable[..., Tensor]) -> _StepFunction:
        def run_step(batch: Batch) -> Batch:
            context = _select_fields(PassContext, batch)
            state = _select_fields(PassState, batch)
            groups = build_groups(batch)
            network = _MaskedNetwork(self.weights, self.backend, batch)
            losses = []
            for pass_weight in _PASS_WEIGHTS:
                # Every pass takes tensors of one layout that require gradients, so that one compilation serves all.
                response = _run_linear_step(state, groups)
                response = response._replace(correction=response.correction.requires_grad_())
                fields = [values if values.requires_grad else values.clone().requires_grad_() for values in state]
                inputs = PassState(*(values.contiguous() for values in fields))._replace(is_initial=state.is_initial)
                state = apply(network, context, inputs, response)
                losses.append(pass_weight * compute_loss(state, context, batch["signal"], batch["true_noise_std"]))
            self.optimizer.minimize_loss(torch.stack(losses).sum())
            return {name: values.detach() for name, values in state._asdict().items()}

        return run_step

    def _capture_step(self, batch: Batch) -> _StepFunction:
        compiled_pass = torch.compile(apply_network, dynamic=False)
        run_step = self._create_step(compiled_pass, torch.compile(_compute_loss, dynamic=False))
        static_batch = {name: values.clone() for name, values in batch.items()}
        stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(2):  # Compilation and autotuning must precede the capture.
                run_step(static_batch)
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            outputs = run_step(static_batch)

        def replay_step(batch: Batch) -> Batch:
            for name, values in batch.items():
                static_batch[name].copy_(values)
            graph.replay()
            return outputs

        return replay_step


def create_recurrent_task(
    weights: NamedArrays,
    training: ImageSource,
    validation: ImageSource,
    validation_batch_count: int,
    seed: int,
    worker_count: int = 0,
) -> RecurrentTask:
    """Return the task of training `weights` on `training`, with batches of the size that suits the device."""
    layouts = _GPU_LAYOUTS if get_device().type == "cuda" else _CPU_LAYOUTS
    factories = [partial(draw_batch, source=source, layouts=layouts) for source in (training, validation)]
    return RecurrentTask(weights, TrainingData(factories[0], factories[1], validation_batch_count, seed, worker_count))


def create_fine_tuning_task(weights: NamedArrays, images: list[Array], seed: int) -> RecurrentTask:
    """Return the task of training on nine tenths of a user's `images`, and validating on the rest."""
    order = np.random.default_rng(seed).permutation(len(images))
    parts = np.split(order, [max(1, len(images) // 10)])
    held_out, training = (ImageSource([images[index] for index in part]) for part in parts)
    return create_recurrent_task(weights, training, held_out, 1, seed)


def _run_linear_step(state: PassState, groups: list[OperatorGroup]) -> LinearResponse:
    return LinearResponse(*LinearStep.apply(state.mean, state.log_gain, groups))


def _select_fields[T: (PassContext, PassState)](kind: type[T], batch: Batch) -> T:
    return kind(*(batch[name] for name in kind._fields))
