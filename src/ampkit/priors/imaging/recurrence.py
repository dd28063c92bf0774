"""What surrounds the network in one pass: its normalised inputs, and the estimate that its outputs give.

Images are `(batch, planes, height, width)` float32 arrays, and scalars `(batch, 1, 1, 1)`. A complex image has two
planes, and every variance here is per plane. The operator is scaled so that the mean eigenvalue of AᴴA is 1.
"""

from math import log
from typing import NamedTuple

from ampkit.priors.imaging.network import CONTROL_COUNT, OUTPUT_COUNT, STRIDE, Backend, BackendArray, Network

# The gain is the linear step's prior variance over the noise variance. A wider range costs conjugate-gradient steps.
_INITIAL_GAIN, _MIN_GAIN, _MAX_GAIN = 3.0, 0.05, 1000.0
# The noise level that the network sees is clipped to this range, in units of the error's standard deviation.
MIN_RELATIVE_NOISE, _MAX_RELATIVE_NOISE = 0.01, 30.0
_MEAN_RIDGE = 0.01  # Keeps the initial constant near zero where the operator hardly measures it.
_MIN_RELATIVE_VARIANCE, _TINY = 1e-9, 1e-18  # Keep the statistics of a constant or zero image finite.
# To luminance and two chrominances, which are nearly independent.
_COLOR_ROTATION = (3**-0.5, 3**-0.5, 3**-0.5), (2**-0.5, 0.0, -(2**-0.5)), (6**-0.5, -2 * 6**-0.5, 6**-0.5)


class PassContext(NamedTuple):
    """What stays fixed during a run."""

    plane_mask: BackendArray  # (batch, planes, 1, 1): 1 for the planes in use.
    plane_count: BackendArray
    probe: BackendArray  # Random ±1 entries, whose response shows the network what the operator does not measure.
    rate: BackendArray  # Real measurements per real unknown.
    known_noise_std: BackendArray  # Negative where the noise is to be estimated.


class PassState(NamedTuple):
    mean: BackendArray
    variance: BackendArray
    noise_std: BackendArray  # The network's estimate, even where the noise is known.
    log_gain: BackendArray  # For the next linear step.
    is_initial: BackendArray  # 1 before the first pass, then 0.
    # In luminance and chrominance: the variance, the last extrapolated and plain corrections, and the last change.
    hidden: tuple[BackendArray, ...]


class LinearResponse(NamedTuple):
    """The linear step's output. With S = (AᴴA + I / gain)⁻¹ Aᴴ and r = y - A mean:"""

    correction: BackendArray  # S r.
    observed_probe: BackendArray  # S A probe.
    residual_power: BackendArray  # The mean square of r.
    corrected_power: BackendArray  # The mean square of r - A S r.


def create_initial_state(
    backend: Backend, context: PassContext, adjoint_y: BackendArray, normal_ones: BackendArray
) -> PassState:
    """Start each real plane at its least-squares constant, given Aᴴ y and AᴴA 1, and a complex image at zero."""
    xp = backend.namespace
    level = adjoint_y.mean((2, 3)) / (normal_ones.mean((2, 3)) + _MEAN_RIDGE)
    ones, one = xp.ones_like(adjoint_y), xp.ones_like(context.rate)
    mean = level[..., None, None] * (context.plane_count != 2) * context.plane_mask * ones
    return PassState(mean, ones, one, one * log(_INITIAL_GAIN), one, (ones, *[xp.zeros_like(ones)] * 3))


def compute_image_mean(values: BackendArray, context: PassContext) -> BackendArray:
    """Return the mean over each image's planes in use."""
    return (_compute_plane_mean(values) * context.plane_mask).sum(1)[:, None] / context.plane_count


def apply_network(network: Network, context: PassContext, state: PassState, response: LinearResponse) -> PassState:
    """Turn the linear step's response into the next state. The result scales with the data.

    The controller reads statistics of the response. It sets the noise level, extrapolates the correction as AMP and
    ADMM do, and tells the U-Net how much error to expect. The U-Net then cleans each plane.
    """
    backend, xp = network.backend, network.backend.namespace
    stop_gradient, is_initial, log_gain = (
        backend.stop_gradient,
        state.is_initial > 0,
        backend.stop_gradient(state.log_gain),
    )
    variance, memory, previous_correction, change = state.hidden
    mean, correction, probe, observed_probe = (
        _rotate_colors(backend, context, planes, _COLOR_ROTATION)
        for planes in (state.mean, response.correction, context.probe, response.observed_probe)
    )

    def compute_rms(values: BackendArray) -> BackendArray:
        return xp.sqrt(_compute_plane_mean(stop_gradient(values) ** 2) + floor)

    def compress_range(values: BackendArray) -> BackendArray:
        return 2 * xp.asinh(values / 2)

    def select_noise_std(estimate: BackendArray) -> BackendArray:
        noise_std = xp.where(context.known_noise_std < 0, stop_gradient(estimate), context.known_noise_std)
        return xp.clip(noise_std, MIN_RELATIVE_NOISE * image_error_std, _MAX_RELATIVE_NOISE * image_error_std)

    corrected = mean + correction
    floor = _MIN_RELATIVE_VARIANCE * compute_image_mean(stop_gradient(corrected) ** 2, context) + _TINY
    correction_rms = compute_rms(correction)
    variance = xp.where(is_initial, correction_rms**2, stop_gradient(variance)) + floor
    error_std, image_error_std = xp.sqrt(_compute_plane_mean(variance)), xp.sqrt(compute_image_mean(variance, context))

    # The probe gives the linear step's mean response r, its mean square, and the gain on noise, gain · r (1 - r).
    null_probe = probe - observed_probe
    observed_share = xp.clip(compute_image_mean(probe * observed_probe, context), 1e-3, 1)
    observed_power = xp.clip(compute_image_mean(observed_probe**2, context), observed_share**2, observed_share)
    noise_gain = xp.clip(xp.exp(log_gain) * (observed_share - observed_power), 1e-3 * observed_share, None)
    # Where the image is flat, the correction is noise alone. Low power means of its local energy find those regions.
    flat_powers = []
    for values in (correction - _apply_box_filter(backend, correction), correction):
        energy = _apply_box_filter(backend, stop_gradient(values) ** 2) + 1e-3 * correction_rms**2
        flat_powers += [xp.exp(compute_image_mean(xp.log(energy), context)) / noise_gain]
        flat_powers += [1 / (compute_image_mean(1 / energy, context) * noise_gain)]
    # The maximum-likelihood noise variance under the linear step's Gaussian model.
    fitted_power = (
        response.corrected_power + compute_image_mean(correction_rms**2, context) * xp.exp(-log_gain) / context.rate
    )
    noise_std = select_noise_std(xp.where(is_initial, xp.sqrt(flat_powers[0]), state.noise_std))

    powers = response.residual_power, response.corrected_power, fitted_power, *flat_powers
    magnitudes = memory, change, xp.clip(corrected, None, 0), corrected - _compute_plane_mean(corrected)
    statistics = [
        log_gain / 4,
        xp.log(observed_share) / 2,
        observed_power / observed_share,
        xp.log(noise_gain) / 3,
        xp.log(xp.clip(context.rate, 0.02, 8)) / 2,
        xp.log(correction_rms / error_std + 0.01) / 2,
        xp.log(noise_std / error_std) / 3,
        xp.log(error_std / image_error_std),
        *(xp.asinh(xp.log(xp.clip(power / noise_std**2, 1e-3, 1e4))) for power in powers),
        *(xp.log(xp.clip(compute_rms(values) / error_std, 0.03, 100)) / 2 for values in magnitudes),
        # Near 1 for a mask, whose response is local, and near its share for an operator that mixes.
        xp.clip(compute_image_mean(observed_probe**4, context) / (observed_power**2 + _TINY), 1, 20) / 3 - 1,
        _compute_plane_mean(stop_gradient(correction * memory)) / (correction_rms * compute_rms(memory)),
        xp.log(compute_rms(correction - _apply_box_filter(backend, correction)) / correction_rms + 0.01),
        state.is_initial,
        backend.to_float32(context.plane_count == 2),
    ]
    statistics = xp.stack([values * xp.ones_like(error_std) for values in statistics], axis=-1)
    controls, embedding = network.compute_controls(statistics[:, :, 0, 0])
    log_noise, log_step, memory_weight, correction_weight, momentum, log_sigma, log_variance, positivity, log_gain = (
        xp.asinh(controls[:, :, index, None, None]) for index in range(CONTROL_COUNT)
    )
    estimated_noise_std = noise_std * xp.exp(compute_image_mean(log_noise, context))
    noise_std = select_noise_std(estimated_noise_std)

    step = observed_share / observed_power * xp.exp(log_step)
    memory = step * correction + xp.tanh(memory_weight) * memory + correction_weight * previous_correction
    noisy = mean + memory + xp.tanh(momentum) * change
    unobserved_power = xp.clip(1 - 2 * step * observed_share + step**2 * observed_power, 1e-4, None)
    sigma = xp.sqrt(step**2 * noise_gain * noise_std**2 + unobserved_power * error_std**2) * xp.exp(log_sigma)
    inputs = [
        (noisy - _compute_plane_mean(noisy)) / sigma,
        xp.ones_like(noisy),
        2 * xp.tanh(noisy / (2 * sigma)),  # Shows a background of exact zeros.
        compress_range(correction / correction_rms),
        compress_range(change / sigma),
        null_probe,
        null_probe * probe,
        xp.log(variance / error_std**2) / 2,
    ]
    height, width = noisy.shape[2:]
    stacked = pad_to_stride(backend, xp.stack(inputs, axis=2))
    outputs = network.evaluate(stacked.reshape(-1, *stacked.shape[2:]), embedding.reshape(-1, embedding.shape[-1]))
    outputs = outputs.reshape(*noisy.shape[:2], *outputs.shape[1:])
    update, log_odds, log_excess, gate = (outputs[:, :, index, :height, :width] for index in range(OUTPUT_COUNT))

    cleaned = noisy + sigma * update
    cleaned = cleaned + xp.tanh(gate) * (corrected - cleaned)
    cleaned = (cleaned - xp.tanh(positivity) * xp.clip(cleaned, None, 0)) * context.plane_mask
    # For white noise the variance is a share of σ². Coloured error can exceed that, or vanish on measured pixels.
    share = 1 / (1 + xp.exp(-xp.clip(log_odds, -12, 12)))
    variance = stop_gradient(sigma) ** 2 * share * xp.exp(log_variance + 8 * xp.tanh(log_excess / 4))
    image_error_std = xp.sqrt(compute_image_mean(stop_gradient(variance), context) + floor)
    log_gain = 2 * xp.log(image_error_std / select_noise_std(estimated_noise_std)) + compute_image_mean(
        log_gain, context
    )
    inverse = tuple(zip(*_COLOR_ROTATION, strict=True))
    return PassState(
        _rotate_colors(backend, context, cleaned, inverse),
        _rotate_colors(backend, context, variance, tuple(tuple(entry**2 for entry in row) for row in inverse)),
        estimated_noise_std,
        xp.clip(log_gain, log(_MIN_GAIN), log(_MAX_GAIN)),
        xp.zeros_like(state.is_initial),
        (variance, memory, correction, xp.where(is_initial, 0, cleaned - mean)),
    )


def _compute_plane_mean(values: BackendArray) -> BackendArray:
    return values.mean((2, 3))[..., None, None]


def _rotate_colors(
    backend: Backend, context: PassContext, planes: BackendArray, matrix: tuple[tuple[float, ...], ...]
) -> BackendArray:
    """Multiply the planes of colour images by `matrix`, and leave other images as they are."""
    if planes.shape[1] < len(matrix):
        return planes
    rows = [sum(weight * planes[:, index] for index, weight in enumerate(row)) for row in matrix]
    return backend.namespace.where(context.plane_count == len(matrix), backend.namespace.stack(rows, axis=1), planes)


def _apply_box_filter(backend: Backend, images: BackendArray) -> BackendArray:
    """The 5 × 5 mean, with the edges repeated."""
    xp, (height, width) = backend.namespace, images.shape[2:]
    rows = xp.concat([images[:, :, :1]] * 2 + [images] + [images[:, :, -1:]] * 2, axis=2)
    summed = sum((rows[:, :, offset : offset + height] for offset in range(1, 5)), rows[:, :, :height])
    columns = xp.concat([summed[..., :1]] * 2 + [summed] + [summed[..., -1:]] * 2, axis=3)
    return sum((columns[..., offset : offset + width] for offset in range(1, 5)), columns[..., :width]) / 25


def pad_to_stride(backend: Backend, values: BackendArray) -> BackendArray:
    """Mirror the last two axes up to multiples of the network's stride."""
    for axis in (-2, -1):
        length = values.shape[axis]
        if length % STRIDE:
            mirrored = [max(length - 1 - offset, 0) for offset in range(-length % STRIDE)]
            padding = values[..., mirrored, :] if axis == -2 else values[..., mirrored]
            values = backend.namespace.concat([values, padding], axis=axis)
    return values
