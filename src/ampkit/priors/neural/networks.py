"""The PyTorch denoisers behind `priors.Neural`. Signals have zero mean and unit variance."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise, product
from math import prod
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ampkit.backend import devices
from ampkit.backend.types import Array, NamedArrays, Shape
from ampkit.priors.torch_backend import TorchBackend
from ampkit.priors.trainer import get_device
from ampkit.priors.unet import UNet, split_axis

MIN_SIGMA, MAX_SIGMA = 0.004, 16.0  # The noise levels of training, relative to the signal's standard deviation.
_CHUNK_ENTRIES = {"cpu": 1 << 16, "cuda": 1 << 23}  # Per forward pass: cache locality against launch overhead.

# Layers ignore PyTorch's default dtype and device, so that a seed always gives the same weights.
_create_linear = partial(nn.Linear, dtype=torch.float32, device="cpu")
_create_convolution = partial(nn.Conv2d, dtype=torch.float32, device="cpu")
_create_transposed_convolution = partial(nn.ConvTranspose2d, dtype=torch.float32, device="cpu")


@dataclass(frozen=True)
class Architecture:
    """Everything that defines a network, except its weights."""

    shape: Shape
    widths: tuple[int, ...]
    blocks: tuple[int, ...]
    stationary: bool  # Photographs: no preferred position, brightness or scale.
    spike: float | None  # The examples' background value after normalisation, if they have one.
    spike_is_lowest: bool


class Posterior(NamedTuple):
    """Each entry's posterior: a slab, and optionally a spike with these log-odds."""

    mean: Tensor
    variance: Tensor
    slab_mean: Tensor
    slab_variance: Tensor
    spike_odds: Tensor | None


def has_fast_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has instructions for bfloat16."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported())
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


class _Residual(nn.Module):
    def __init__(self, first: nn.Conv2d | nn.Linear, second: nn.Conv2d | nn.Linear) -> None:
        super().__init__()
        self.first, self.second = first, second
        second.weight.data *= 0.2

    def forward(self, features: Tensor) -> Tensor:
        residual: Tensor = self.second(functional.relu(self.first(features), inplace=True))
        return residual.add_(features)


class _UNetLayers(nn.Module):
    """The parameters of a `UNet`, under the names and in the layouts that files have."""

    def __init__(self, inputs: int, outputs: int, architecture: Architecture) -> None:
        super().__init__()
        widths = architecture.widths
        bias = not architecture.stationary

        def create_convolution(input_count: int, output_count: int) -> nn.Conv2d:
            return _create_convolution(input_count, output_count, 3, bias=bias)

        def create_stage(width: int, count: int) -> nn.Sequential:
            return nn.Sequential(
                *(_Residual(create_convolution(width, width), create_convolution(width, width)) for _ in range(count))
            )

        self.first = create_convolution(4 * inputs, widths[0])
        self.encoders = nn.ModuleList(map(create_stage, widths, architecture.blocks, strict=True))
        self.decoders = nn.ModuleList(map(create_stage, widths[:-1], architecture.blocks[:-1], strict=True))
        self.downs = nn.ModuleList(_create_convolution(a, b, 2, 2, bias=bias) for a, b in pairwise(widths))
        self.ups = nn.ModuleList(_create_transposed_convolution(b, a, 2, 2, bias=bias) for a, b in pairwise(widths))
        self.last = create_convolution(widths[0], 4 * outputs)

    def forward(self, planes: Tensor) -> Tensor:
        stages: list[tuple[int, Any]] = [*enumerate(self.encoders), *reversed(list(enumerate(self.decoders)))]
        blocks = [(level, block) for level, stage in stages for block in stage]
        layers: dict[str, Any] = {"head": self.first, "tail": self.last}
        for index, (_, block) in enumerate(blocks):
            layers |= {f"block{index}.first": block.first, f"block{index}.second": block.second}
        weights = {f"{name}.kernel": layer.weight.permute(0, 2, 3, 1) for name, layer in layers.items()}
        weights |= {f"{name}.bias": layer.bias for name, layer in layers.items()}
        resamplers: Iterable[tuple[Any, Any]] = zip(self.downs, self.ups, strict=True)
        for level, (down, up) in enumerate(resamplers):
            weights[f"down{level}.projection"] = down.weight.permute(0, 2, 3, 1).flatten(1)
            weights[f"down{level}.bias"] = down.bias
            weights[f"up{level}.projection"] = up.weight.permute(2, 3, 1, 0).flatten(0, 2)
            weights[f"up{level}.bias"] = None if up.bias is None else up.bias.repeat(4)
        dtype = torch.bfloat16 if torch.is_autocast_enabled(planes.device.type) else torch.float32
        unet = UNet(weights, tuple(level for level, _ in blocks), TorchBackend(dtype, uses_winograd=False))
        outputs: Tensor = unet.evaluate(planes)
        return outputs


class _Dense(nn.Module):
    def __init__(self, outputs: int, architecture: Architecture) -> None:
        super().__init__()
        size, width = prod(architecture.shape), architecture.widths[0]
        self.first = _create_linear(size, width)
        self.level = nn.Sequential(_create_linear(1, 32), nn.SiLU(), _create_linear(32, 2 * width))
        self.body = nn.Sequential(
            *(
                _Residual(_create_linear(width, width), _create_linear(width, width))
                for _ in range(architecture.blocks[0])
            )
        )
        self.last = _create_linear(width, outputs * size)

    def forward(self, noisy: Tensor, level: Tensor) -> Tensor:
        gain, shift = self.level(level).chunk(2, 1)
        heads: Tensor = self.last(self.body(self.first(noisy) * (1 + gain) + shift))
        return heads.view(len(noisy), -1, noisy.shape[1])


class Network(nn.Module):
    """Maps a noisy batch and one σ per signal to each entry's posterior, in one pass."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        outputs = 2 if architecture.spike is None else 3
        self.body: _UNetLayers | _Dense
        if len(architecture.shape) == 2:
            self.body = _UNetLayers(2, outputs, architecture)
        else:
            self.body = _Dense(outputs + 1, architecture)
        self.body.last.weight.data *= 0.1

    def forward(self, noisy: Tensor, sigma: Tensor, reduced_precision: bool = False) -> Posterior:
        sigma = sigma.reshape(-1, *[1] * (noisy.ndim - 1))
        clamped_sigma = sigma.clamp(min=MIN_SIGMA)
        with torch.autocast(noisy.device.type, torch.bfloat16, enabled=reduced_precision):
            correction, variance_logit, *odds = self._compute_heads(noisy, clamped_sigma)
        # Below the levels of training, Tweedie's formula says how the correction shrinks.
        attenuation = (sigma / clamped_sigma) ** 2
        slab_mean = noisy + attenuation * correction
        slab_variance = sigma**2 / (1 + attenuation * torch.exp(-variance_logit.clamp(-20, 20)) + sigma**2 / 16)
        spike = self.architecture.spike
        if spike is None:
            return Posterior(slab_mean, slab_variance, slab_mean, slab_variance, None)
        distance = functional.relu(noisy - spike) if self.architecture.spike_is_lowest else noisy - spike
        spike_odds = 4 * odds[0] - 0.5 * (distance / sigma) ** 2 - 0.5 * torch.log(attenuation)
        slab = torch.sigmoid(-spike_odds)
        offset = slab_mean - spike
        variance = slab * (slab_variance + (1 - slab) * offset**2)
        return Posterior(spike + slab * offset, variance, slab_mean, slab_variance, spike_odds)

    @torch.no_grad()
    def denoise(self, noisy: Array, sigma: Array) -> tuple[Array, Array]:
        """Return the posterior mean and variance of a float32 batch, computed in chunks and tiles of bounded size."""
        device = self.body.last.weight.device
        home, inputs = devices.get_device(noisy), devices.Device("torch", device).move((noisy, sigma))
        images, sigmas = cast(tuple[Tensor, Tensor], inputs)
        mean, variance = torch.empty_like(images), torch.empty_like(images)
        row_count = max(1, _CHUNK_ENTRIES[device.type] // prod(noisy.shape[1:]))
        tiles = list(product(*map(split_axis, noisy.shape[1:]))) if isinstance(self.body, _UNetLayers) else [()]
        for start, tile in product(range(0, len(images), row_count), tiles):
            rows = slice(start, start + row_count)
            source, target, interior = (
                (rows if index < 2 else slice(None), *(slices[index] for slices in tile)) for index in range(3)
            )
            posterior = self(images[source].contiguous(), sigmas[rows], has_fast_bfloat16(device))
            mean[target], variance[target] = (moment[interior] for moment in posterior[:2])
        return home.convert(mean), home.convert(variance)

    def _compute_heads(self, noisy: Tensor, sigma: Tensor) -> list[Tensor]:
        """The slab's shift from `noisy`, the log-odds of its variance over σ², and optionally the spike's log-odds."""
        input_scale = torch.rsqrt(1 + sigma**2)
        if self.architecture.stationary:
            # Without biases the network scales with its input, so it has no preferred range of values.
            centered = noisy - noisy.mean((1, 2), keepdim=True)
            planes = torch.stack([centered, sigma.expand_as(noisy)], 1)
            correction, *other_heads = (
                self.body(planes * input_scale[:, None]).float().div(input_scale[:, None]).unbind(1)
            )
            return [correction, *(head / sigma for head in other_heads)]
        level = torch.log(sigma) / 2 + 0.5
        if isinstance(self.body, _Dense):
            prediction, weight_logit, *other_heads = (
                self.body((noisy * input_scale).flatten(1), level.flatten(1)).float().unbind(1)
            )
            # A narrow layer cannot carry the noise through, so it predicts the signal and that prediction's weight.
            weight = torch.sigmoid(weight_logit.view_as(noisy) + torch.log(sigma) + 1)
            return [weight * (prediction.view_as(noisy) - noisy), *(head.view_as(noisy) for head in other_heads)]
        correction, *other_heads = (
            self.body(torch.stack([noisy * input_scale, level.expand_as(noisy)], 1)).float().unbind(1)
        )
        return [sigma * input_scale * correction - (sigma * input_scale) ** 2 * noisy, *other_heads]


def build_network(architecture: Architecture, seed: int = 0) -> Network:
    """Return a randomly initialised network on `get_device()`. PyTorch's global generator is left unchanged."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = Network(architecture)
    network.to(get_device(), memory_format=torch.channels_last)  # type: ignore[call-overload]
    return network


def load_network(architecture: Architecture, weights: NamedArrays) -> Network:
    """Return a network with these `weights`, for inference."""
    network = build_network(architecture)
    network.load_state_dict({name: torch.from_numpy(values.astype(np.float32)) for name, values in weights.items()})
    return network.eval()
