"""The training problems' operators in PyTorch: batched, with static shapes so that a CUDA graph can capture them.

Each group maps `(..., problems, 3, size, size)` planes to its own measurements, over any leading axes.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from ampkit.priors.imaging.training.problems import BatchLayout
from ampkit.priors.imaging.training.task import Batch

_IMAGE_AXES = (-3, -2, -1)


class OperatorGroup(ABC):
    """Operators of one form, for the problems in `rows` of a batch."""

    def __init__(self, batch: Batch, rows: slice) -> None:
        self.batch = batch
        self.rows = rows

    @abstractmethod
    def apply(self, planes: Tensor) -> Tensor: ...

    @abstractmethod
    def apply_adjoint(self, values: Tensor) -> Tensor: ...

    @abstractmethod
    def get_unit_noise(self) -> tuple[Tensor, Tensor]:
        """Return unit noise on each real measurement, and each problem's count of those."""

    @abstractmethod
    def solve_regularized(self, residual: Tensor, gain: Tensor, iteration_count: int) -> Tensor:
        """Return (AᴴA + I / gain)⁻¹ Aᴴ residual."""

    def expand_per_problem(self, values: Tensor) -> Tensor:
        return values

    def sum_per_problem(self, values: Tensor) -> Tensor:
        return values.sum(_IMAGE_AXES, keepdim=True)


class DiagonalGroup(OperatorGroup):
    """Signs, a separable unitary transform and weights. The planes of a complex image share one coefficient array."""

    def _get_complex_mask(self) -> tuple[Tensor, Tensor]:
        plane_index = torch.arange(3, device=self.batch["signal"].device).view(3, 1, 1)
        is_complex = self.batch["plane_count"][self.rows] == 2
        return is_complex & (plane_index == 0), is_complex & (plane_index == 1)

    def _transform(self, planes: Tensor) -> Tensor:
        is_real_part, is_imaginary_part = self._get_complex_mask()
        planes, basis = planes * self.batch["signs"], self.batch["basis"]
        return basis @ torch.complex(planes * ~is_imaginary_part, planes.roll(-1, -3) * is_real_part) @ basis.mT

    def apply(self, planes: Tensor) -> Tensor:
        return self._transform(planes) * self.batch["singular_values"]

    def apply_adjoint(self, values: Tensor) -> Tensor:
        basis = self.batch["basis"]
        packed = basis.mH @ (values * self.batch["singular_values"]) @ basis.conj()
        return torch.where(self._get_complex_mask()[1], packed.imag.roll(1, -3), packed.real) * self.batch["signs"]

    def get_unit_noise(self) -> tuple[Tensor, Tensor]:
        support = self.batch["singular_values"] > 0
        plane_mask = self.batch["plane_mask"][self.rows]
        noise = self._transform(self.batch["diagonal_noise"] * plane_mask) * support
        return noise, self.sum_per_problem(support * plane_mask)

    def solve_regularized(self, residual: Tensor, gain: Tensor, iteration_count: int) -> Tensor:
        return self.apply_adjoint(residual / (self.batch["singular_values"] ** 2 + 1 / gain))


class IterativeGroup(OperatorGroup):
    """Solves by conjugate gradients, on a packed form of the planes that leaves out the unused ones."""

    @abstractmethod
    def pack_planes(self, planes: Tensor) -> Tensor: ...

    @abstractmethod
    def unpack_planes(self, packed: Tensor) -> Tensor: ...

    @abstractmethod
    def apply_packed(self, packed: Tensor) -> Tensor: ...

    @abstractmethod
    def apply_packed_adjoint(self, values: Tensor) -> Tensor: ...

    def apply(self, planes: Tensor) -> Tensor:
        return self.apply_packed(self.pack_planes(planes))

    def apply_adjoint(self, values: Tensor) -> Tensor:
        return self.unpack_planes(self.apply_packed_adjoint(values))

    def precondition(self, packed: Tensor, ridge: Tensor) -> Tensor:
        return packed

    def solve_regularized(self, residual: Tensor, gain: Tensor, iteration_count: int) -> Tensor:
        ridge = self.expand_per_problem(1 / gain)
        gradient = self.apply_packed_adjoint(residual)
        direction = self.precondition(gradient, ridge)
        solution = torch.zeros_like(gradient)
        energy = (gradient * direction).sum(_IMAGE_AXES, keepdim=True)
        for _ in range(iteration_count):
            product = torch.addcmul(self.apply_packed_adjoint(self.apply_packed(direction)), direction, ridge)
            step = energy / (direction * product).sum(_IMAGE_AXES, keepdim=True).clamp(min=1e-30)
            solution.addcmul_(step, direction)
            gradient = torch.addcmul(gradient, step, product, value=-1)
            preconditioned = self.precondition(gradient, ridge)
            previous_energy = energy.clamp(min=1e-30)
            energy = (gradient * preconditioned).sum(_IMAGE_AXES, keepdim=True)
            direction = torch.addcmul(preconditioned, energy / previous_energy, direction)
        return self.unpack_planes(solution)


class ConvolutionGroup(IterativeGroup):
    """Each plane in use is packed as a problem of its own. Grey problems come first."""

    def __init__(self, batch: Batch, rows: slice, layout: BatchLayout) -> None:
        super().__init__(batch, rows)
        self.layout = layout
        self.grey_count = layout.grey_convolution_count
        self.transfer, self.window, self.spectrum = (
            self.expand_per_problem(batch[name][:, None]) for name in ("transfer", "window", "spectrum")
        )
        self.conjugate_transfer = self.transfer.conj().resolve_conj()

    def expand_per_problem(self, values: Tensor) -> Tensor:
        return self.pack_planes(values.expand(-1, 3, -1, -1))

    def pack_planes(self, planes: Tensor) -> Tensor:
        grey, colour = planes.tensor_split([self.grey_count], -4)
        return torch.cat([grey[..., :1, :, :], colour.flatten(-4, -3).unsqueeze(-3)], -4)

    def unpack_planes(self, packed: Tensor) -> Tensor:
        grey, colour = packed.tensor_split([self.grey_count], -4)
        colour = torch.unflatten(colour.squeeze(-3), -3, (self.layout.colour_convolution_count, 3))
        return torch.cat([torch.nn.functional.pad(grey, (0, 0, 0, 0, 0, 2)), colour], -4)

    def sum_per_problem(self, values: Tensor) -> Tensor:
        return super().sum_per_problem(self.unpack_planes(super().sum_per_problem(values)))

    def apply_packed(self, packed: Tensor) -> Tensor:
        return torch.fft.irfft2(torch.fft.rfft2(packed, (self.layout.padded_size,) * 2) * self.transfer) * self.window

    def apply_packed_adjoint(self, values: Tensor) -> Tensor:
        size = self.layout.size
        return torch.fft.irfft2(torch.fft.rfft2(values * self.window) * self.conjugate_transfer)[..., :size, :size]

    def precondition(self, packed: Tensor, ridge: Tensor) -> Tensor:
        return torch.fft.irfft2(torch.fft.rfft2(packed) / (self.spectrum + ridge))

    def get_unit_noise(self) -> tuple[Tensor, Tensor]:
        # A scan's measurements are the Fourier coefficients on its spokes; every other transfer has no zeros.
        is_measured = self.window > 0
        support = (self.transfer != 0) | ~is_measured.all((-2, -1), keepdim=True)
        noise = torch.fft.irfft2(torch.fft.rfft2(self.pack_planes(self.batch["convolution_noise"])) * support)
        return noise * is_measured, self.sum_per_problem(is_measured * support.float().mean((-2, -1), keepdim=True))


class SenseGroup(IterativeGroup):
    """The packed form is `(..., problems, size, size, 2)`: a view of the complex image."""

    def pack_planes(self, planes: Tensor) -> Tensor:
        return planes[..., :2, :, :].movedim(-3, -1).contiguous()

    def unpack_planes(self, packed: Tensor) -> Tensor:
        return torch.nn.functional.pad(packed.movedim(-1, -3), (0, 0, 0, 0, 0, 1))

    def apply_packed(self, packed: Tensor) -> Tensor:
        coil_images = torch.view_as_complex(packed).unsqueeze(-3) * self.batch["maps"]
        return torch.fft.fft2(coil_images) * (self.batch["weights"] / packed.shape[-2])

    def apply_packed_adjoint(self, values: Tensor) -> Tensor:
        coil_images = torch.fft.ifft2(values * (self.batch["weights"] / values.shape[-1]), norm="forward")
        return torch.view_as_real((coil_images * self.batch["maps"].conj()).sum(-3))

    def get_unit_noise(self) -> tuple[Tensor, Tensor]:
        support = (self.batch["weights"] > 0) & (self.batch["maps"] != 0).any((-2, -1), keepdim=True)
        return torch.view_as_complex(self.batch["coil_noise"]) * support, 2 * self.sum_per_problem(support).float()


def get_layout(batch: Batch) -> BatchLayout:
    """Return the layout from the shapes alone, which costs no transfer from the device."""
    colour_count = len(batch["colour_marker"]) if "colour_marker" in batch else 0
    grey_count = len(batch["transfer"]) - colour_count
    return BatchLayout(batch["signal"].shape[-1], len(batch["basis"]), grey_count, colour_count, len(batch["maps"]))


def build_groups(batch: Batch) -> list[OperatorGroup]:
    """Return the groups, in the order of the batch's rows."""
    layout = get_layout(batch)
    first = layout.diagonal_count
    second = first + layout.grey_convolution_count + layout.colour_convolution_count
    return [
        DiagonalGroup(batch, slice(0, first)),
        ConvolutionGroup(batch, slice(first, second), layout),
        SenseGroup(batch, slice(second, None)),
    ]
