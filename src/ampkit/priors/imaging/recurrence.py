"""One pass of the recurrent network: from the linear step's response to the next estimate. It scales with the data.

The controller reads statistics of the response. It sets the noise level, extrapolates the correction as AMP and ADMM
do, and tells the U-Net how much error to expect. The U-Net then cleans each plane.
"""

from math import log
from typing import NamedTuple

from ampkit.priors.imaging.network import CONTROL_COUNT, OUTPUT_COUNT, Network
from ampkit.priors.imaging.pass_state import LinearResponse, PassContext, PassState, compute_image_mean
from ampkit.priors.imaging.planes import (
    COLOR_ROTATION,
    INVERSE_ROTATION,
    VARIANCE_ROTATION,
    apply_box_filter,
    compute_plane_mean,
    rotate_colors,
)
from ampkit.priors.unet import Backend, BackendArray

_GAIN_RANGE = 0.05, 1000.0  # A wider range costs conjugate-gradient steps.
_RELATIVE_NOISE_RANGE = 0.01, 30.0  # Of the noise level that the network sees, in standard deviations of the error.
_MIN_RELATIVE_VARIANCE = 1e-9  # With the next, it keeps the statistics of a constant or zero image finite.
_TINY = 1e-18
_MAX_INPUT = 2000.0  # In standard deviations of the error. It keeps a bright point within half precision.


class _Controls(NamedTuple):
    log_noise: BackendArray
    log_step: BackendArray
    memory_weight: BackendArray
    correction_weight: BackendArray
    momentum: BackendArray
    log_sigma: BackendArray
    log_variance: BackendArray
    positivity: BackendArray
    log_gain: BackendArray


class _Analysis:
    """The linear step's response in luminance and chrominance, and what it says about the error and the noise."""

    def __init__(self, backend: Backend, context: PassContext, state: PassState, response: LinearResponse) -> None:
        xp = backend.namespace
        self.backend = backend
        self.context = context
        self.state = state
        self.response = response
        self.mean, self.correction, self.probe, self.observed_probe = (
            rotate_colors(backend, planes, context.plane_count, COLOR_ROTATION)
            for planes in (state.mean, response.correction, context.probe, response.observed_probe)
        )
        self.corrected = self.mean + self.correction
        power = compute_image_mean(backend.stop_gradient(self.corrected) ** 2, context)
        self.floor = _MIN_RELATIVE_VARIANCE * power + _TINY
        self.correction_rms = self.compute_rms(self.correction)
        self.detail = backend.stop_gradient(self.correction)
        self.detail = self.detail - apply_box_filter(backend, self.detail)

        previous_variance = backend.stop_gradient(state.rotated_variance)
        self.variance = xp.where(state.is_initial > 0, self.correction_rms**2, previous_variance) + self.floor
        self.error_std = xp.sqrt(compute_plane_mean(self.variance))
        self.image_error_std = xp.sqrt(compute_image_mean(self.variance, context))

        # The probe gives the linear step's mean response r, its mean square, and the gain on noise, gain · r (1 - r).
        self.log_gain = backend.stop_gradient(state.log_gain)
        share = xp.clip(compute_image_mean(self.probe * self.observed_probe, context), 1e-3, 1)
        self.observed_share = share
        self.observed_power = xp.clip(compute_image_mean(self.observed_probe**2, context), share**2, share)
        self.noise_gain = xp.clip(xp.exp(self.log_gain) * (share - self.observed_power), 1e-3 * share, None)
        self.flat_powers = self._estimate_flat_powers()
        self.noise_std = self.select_noise_std(
            xp.where(state.is_initial > 0, xp.sqrt(self.flat_powers[0]), state.noise_std)
        )

    def compute_rms(self, values: BackendArray) -> BackendArray:
        return self.backend.namespace.sqrt(compute_plane_mean(self.backend.stop_gradient(values) ** 2) + self.floor)

    def select_noise_std(self, estimate: BackendArray) -> BackendArray:
        """Return the known noise level or else `estimate`, within the range that the network is trained on."""
        xp = self.backend.namespace
        known = self.context.known_noise_std
        noise_std = xp.where(known < 0, self.backend.stop_gradient(estimate), known)
        return xp.clip(noise_std, *(bound * self.image_error_std for bound in _RELATIVE_NOISE_RANGE))

    def _estimate_flat_powers(self) -> list[BackendArray]:
        """Where the image is flat, the correction is noise alone. Low power means of its local energy find that."""
        xp = self.backend.namespace
        powers = []
        for values in (self.detail, self.backend.stop_gradient(self.correction)):
            energy = apply_box_filter(self.backend, values**2) + 1e-3 * self.correction_rms**2
            powers.append(xp.exp(compute_image_mean(xp.log(energy), self.context)) / self.noise_gain)
            powers.append(1 / (compute_image_mean(1 / energy, self.context) * self.noise_gain))
        return powers

    def build_statistics(self) -> BackendArray:
        """Return the controller's `(batch, planes, STATISTIC_COUNT)` inputs."""
        xp = self.backend.namespace
        context = self.context
        state = self.state
        # The maximum-likelihood noise variance under the linear step's Gaussian model.
        prior_term = compute_image_mean(self.correction_rms**2, context) * xp.exp(-self.log_gain) / context.rate
        fitted_power = self.response.corrected_power + prior_term
        powers = self.response.residual_power, self.response.corrected_power, fitted_power, *self.flat_powers
        contrast = self.corrected - compute_plane_mean(self.corrected)
        images = state.extrapolation, state.change, xp.clip(self.corrected, None, 0), contrast
        magnitudes = [self.compute_rms(values) for values in images]
        # Near 1 for a mask, whose response is local, and near its share for an operator that mixes.
        kurtosis = compute_image_mean((self.observed_probe**2) ** 2, context) / (self.observed_power**2 + _TINY)
        alignment = compute_plane_mean(self.backend.stop_gradient(self.correction * state.extrapolation))
        statistics = [
            self.log_gain / 4,
            xp.log(self.observed_share) / 2,
            self.observed_power / self.observed_share,
            xp.log(self.noise_gain) / 3,
            xp.log(xp.clip(context.rate, 0.02, 8)) / 2,
            xp.log(self.correction_rms / self.error_std + 0.01) / 2,
            xp.log(self.noise_std / self.error_std) / 3,
            xp.log(self.error_std / self.image_error_std),
            *(xp.asinh(xp.log(xp.clip(power / self.noise_std**2, 1e-3, 1e4))) for power in powers),
            *(xp.log(xp.clip(magnitude / self.error_std, 0.03, 100)) / 2 for magnitude in magnitudes),
            xp.clip(kurtosis, 1, 20) / 3 - 1,
            alignment / (self.correction_rms * magnitudes[0]),
            xp.log(self.compute_rms(self.detail) / self.correction_rms + 0.01),
            state.is_initial,
            self.backend.to_float32(context.plane_count == 2),
        ]
        return xp.stack([values * xp.ones_like(self.error_std) for values in statistics], axis=-1)[:, :, 0, 0]


def apply_network(network: Network, context: PassContext, state: PassState, response: LinearResponse) -> PassState:
    """Return the state after the pass whose linear step gave `response`."""
    backend = network.backend
    xp = backend.namespace
    analysis = _Analysis(backend, context, state, response)
    outputs, embedding = network.compute_controls(analysis.build_statistics())
    controls = _Controls(*(xp.asinh(outputs[:, :, index, None, None]) for index in range(CONTROL_COUNT)))
    estimated_noise_std = analysis.noise_std * xp.exp(compute_image_mean(controls.log_noise, context))
    noise_std = analysis.select_noise_std(estimated_noise_std)

    step = analysis.observed_share / analysis.observed_power * xp.exp(controls.log_step)
    memory = xp.tanh(controls.memory_weight) * state.extrapolation + controls.correction_weight * state.correction
    extrapolation = step * analysis.correction + memory
    noisy = analysis.mean + extrapolation + xp.tanh(controls.momentum) * state.change
    unobserved_share = xp.clip(1 - 2 * step * analysis.observed_share + step**2 * analysis.observed_power, 1e-4, None)
    sigma = xp.sqrt(step**2 * analysis.noise_gain * noise_std**2 + unobserved_share * analysis.error_std**2)
    sigma = sigma * xp.exp(controls.log_sigma)
    mean, variance = _clean_planes(network, analysis, controls, embedding, noisy, sigma)

    error_std = xp.sqrt(compute_image_mean(backend.stop_gradient(variance), context) + analysis.floor)
    log_gain = 2 * xp.log(error_std / noise_std) + compute_image_mean(controls.log_gain, context)
    return PassState(
        mean=rotate_colors(backend, mean, context.plane_count, INVERSE_ROTATION),
        variance=rotate_colors(backend, variance, context.plane_count, VARIANCE_ROTATION),
        noise_std=estimated_noise_std,
        log_gain=xp.clip(log_gain, *map(log, _GAIN_RANGE)),
        is_initial=xp.zeros_like(state.is_initial),
        rotated_variance=variance,
        extrapolation=extrapolation,
        correction=analysis.correction,
        change=(mean - analysis.mean) * (1 - state.is_initial),
    )


def _clean_planes(
    network: Network,
    analysis: _Analysis,
    controls: _Controls,
    embedding: BackendArray,
    noisy: BackendArray,
    sigma: BackendArray,
) -> tuple[BackendArray, BackendArray]:
    """Run the U-Net on planes whose error is about `sigma`, and return their mean and variance."""
    xp = network.backend.namespace
    null_probe = analysis.probe - analysis.observed_probe
    inputs = [
        xp.clip((noisy - compute_plane_mean(noisy)) / sigma, -_MAX_INPUT, _MAX_INPUT),
        xp.ones_like(noisy),
        2 * xp.tanh(noisy / (2 * sigma)),  # Shows a background of exact zeros.
        2 * xp.asinh(analysis.correction / (2 * analysis.correction_rms)),
        2 * xp.asinh(analysis.state.change / (2 * sigma)),
        null_probe,
        null_probe * analysis.probe,
        xp.log(analysis.variance / analysis.error_std**2) / 2,
    ]
    planes = [values.reshape(-1, *noisy.shape[2:]) for values in inputs]
    outputs = network.evaluate(planes, embedding.reshape(-1, embedding.shape[-1]))
    update, log_odds, log_excess, gate = (outputs[:, index].reshape(noisy.shape) for index in range(OUTPUT_COUNT))

    mean = noisy + sigma * update
    mean = mean + xp.tanh(gate) * (analysis.corrected - mean)
    mean = (mean - xp.tanh(controls.positivity) * xp.clip(mean, None, 0)) * analysis.context.plane_mask
    # For white noise the variance is a share of σ². Coloured error can exceed that, or vanish on measured pixels.
    share = 1 / (1 + xp.exp(-xp.clip(log_odds, -12, 12)))
    excess = xp.exp(controls.log_variance + 8 * xp.tanh(log_excess / 4))
    return mean, network.backend.stop_gradient(sigma) ** 2 * share * excess
