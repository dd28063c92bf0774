"""The network's operations in PyTorch, for training and for GPUs."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ampkit.backend.types import Array
from ampkit.priors.numpy_backend import NumpyBackend

_CPU_BACKEND = NumpyBackend()


class _CpuKernel:
    """A kernel with its Winograd forms, which all passes of a training step share."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight
        self.forward_form = _CPU_BACKEND.prepare_kernel(weight.detach().numpy())

    @cached_property
    def backward_form(self) -> Array:
        return _CPU_BACKEND.prepare_kernel(self.weight.detach().numpy()[:, ::-1, ::-1].transpose(3, 1, 2, 0))


class _WinogradConvolution(torch.autograd.Function):
    """On a CPU, the NumPy backend's convolution takes a third of the time of PyTorch's."""

    @staticmethod
    def forward(context: Any, features: Tensor, weight: Tensor, kernel: _CpuKernel) -> Tensor:
        context.save_for_backward(features)
        context.kernel = kernel
        return torch.from_numpy(_CPU_BACKEND.convolve(features.detach().numpy(), kernel.forward_form))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        features, output_gradient = context.saved_tensors[0].detach().numpy(), gradient.contiguous().numpy()
        feature_gradient = _CPU_BACKEND.convolve(output_gradient, context.kernel.backward_form)
        kernel_gradient = _CPU_BACKEND.compute_kernel_gradient(features, output_gradient)
        return torch.from_numpy(feature_gradient), torch.from_numpy(kernel_gradient), None


class TorchBackend:
    """Args:
    feature_dtype: The precision of the convolutions. Everything outside the network stays in float32.
    uses_winograd: Whether to use the NumPy backend's convolution on a CPU. It needs float32, and channel counts that
        are multiples of 16.
    """

    namespace = torch

    def __init__(self, feature_dtype: torch.dtype, uses_winograd: bool = True) -> None:
        self.feature_dtype = feature_dtype
        self._uses_winograd = uses_winograd

    def prepare_kernel(self, kernel: Tensor) -> Tensor | _CpuKernel:
        return _CpuKernel(kernel) if kernel.is_cpu and self._uses_winograd else kernel

    def convolve(
        self,
        features: Tensor,
        kernel: Tensor | _CpuKernel,
        modulation: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        if isinstance(kernel, _CpuKernel):
            outputs = _WinogradConvolution.apply(features, kernel.weight, kernel)
        else:
            kernel = self.to_feature_dtype(kernel).permute(0, 3, 1, 2)
            outputs = functional.conv2d(features.permute(0, 3, 1, 2), kernel, padding=1).permute(0, 2, 3, 1)
        if modulation is not None:
            scale, shift = modulation[:, None, None, :].chunk(2, 3)
            outputs = self.to_feature_dtype(functional.relu((1 + scale) * outputs + shift))
        return outputs if residual is None else outputs + residual

    def to_feature_dtype(self, values: Tensor) -> Tensor:
        return values.to(self.feature_dtype)

    def to_float32(self, values: Tensor) -> Tensor:
        return values.float()

    def stop_gradient(self, values: Tensor) -> Tensor:
        return values.detach()
