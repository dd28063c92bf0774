import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy.optimize import lsq_linear
from skimage import data
from skimage.restoration import denoise_tv_chambolle

import ampkit
from ampkit import denoisers, operators, priors
from ampkit.denoisers import nonlocal_kernel
from ampkit.denoisers.total_variation import denoise_lines
from ampkit.steps import Batch, SignalSpec

IMAGE_DENOISERS = [
    denoisers.NonLocalMeans(),
    denoisers.NonLocalMeans(weights="binary"),
    denoisers.TotalVariation(),
    denoisers.WaveletShrinkage(),
]


def apply_denoiser(denoiser, values, sigma, channel_axis=None):
    values = (
        values.astype(np.complex64 if np.iscomplexobj(values) else np.float32)
        if denoiser.traits.single_precision
        else values
    )
    batch = Batch(SignalSpec(values.shape, values.dtype, channel_axis), np.arange(1), np.ones((1, 1)), np.ones((1, 1)))
    return denoiser.apply(values.reshape(1, -1), np.array([[sigma]]), batch, None)


@pytest.mark.parametrize(
    ("denoiser", "shape", "channel_axis"),
    [
        (denoisers.NonLocalMeans(), (7, 9), None),
        (denoisers.NonLocalMeans(), (4, 5, 3), 2),
        (denoisers.NonLocalMeans(), (30,), None),
        (denoisers.SoftThreshold(1.0), (24,), None),
        (denoisers.BlockSoftThreshold(4, 1.5), (24,), None),
        (denoisers.JamesStein(6), (24,), None),
        (denoisers.WaveletShrinkage(threshold=1.0), (6, 7), None),
        (denoisers.TotalVariation(1.0), (30,), None),
    ],
)
@pytest.mark.parametrize("directions", [(1,), (1, 1j)])
def test_divergence_matches_finite_differences(denoiser, shape, channel_axis, directions, rng):
    noisy, step = (
        sum(direction * 1.3 * rng.standard_normal(shape) for direction in directions),
        3e-3 if denoiser.traits.single_precision else 1e-7,
    )
    slopes = []
    for index in range(noisy.size):
        for direction in directions:
            perturbation = step * direction * np.eye(noisy.size)[index].reshape(shape)
            above, below = (
                apply_denoiser(denoiser, noisy + sign * perturbation, 1.0, channel_axis)[0][0, index]
                for sign in (1, -1)
            )
            slopes.append(((above - below) / (2 * step * direction)).real)
    assert apply_denoiser(denoiser, noisy, 1.0, channel_axis)[1].mean() == pytest.approx(np.mean(slopes), abs=2e-4)


@pytest.mark.parametrize("weights", ["smooth", "binary"])
def test_nonlocal_means_matches_its_definition_across_tiles_and_threads(weights, rng):
    image = rng.standard_normal((13, nonlocal_kernel.TILE_WIDTH + 9)) + np.arange(13)[:, None] // 6
    denoiser = denoisers.NonLocalMeans(weights=weights)
    taps, (knee, cutoff, center_weight) = denoiser._compute_profile(1, standalone=True)
    padded, total, weight_sum = (
        np.pad(image, 7, constant_values=np.nan),
        center_weight * image,
        np.full(image.shape, float(center_weight)),
    )

    def get_shifted(dy, dx):
        return padded[7 + dy : 20 + dy, 7 + dx : 7 + dx + image.shape[1]]

    for dy, dx in np.ndindex(11, 11):
        if 0 < (dy - 5) ** 2 + (dx - 5) ** 2 <= 30:
            terms = (
                taps[p]
                * taps[q]
                * np.nan_to_num((get_shifted(p - 2, q - 2) - get_shifted(p + dy - 7, q + dx - 7)) ** 2, nan=2)
                for p, q in np.ndindex(5, 5)
            )
            weight = np.clip((cutoff - sum(terms) / 2) / max(cutoff - knee, 1e-6), 0, 1) ** 4 * np.isfinite(
                get_shifted(dy - 5, dx - 5)
            )
            total, weight_sum = total + weight * np.nan_to_num(get_shifted(dy - 5, dx - 5)), weight_sum + weight
    assert np.quantile(np.abs(denoiser.denoise(image, 1.0).mean - total / weight_sum), 0.999) < 1e-5


def test_total_variation_matches_other_solvers(rng, photo):
    line, difference = np.repeat(rng.standard_normal(8), 5) + 0.4 * rng.standard_normal(40), np.diff(np.eye(40), axis=0)
    for weight in (0.01, 0.6, 50):
        dual = lsq_linear(difference.T, line, (-weight, weight), "bvls").x
        np.testing.assert_allclose(
            denoise_lines(line[None], np.array([weight]))[0][0], line - difference.T @ dual, atol=1e-9
        )
    noisy = photo[:40, :50] + 0.1 * rng.standard_normal((40, 50))
    reference = denoise_tv_chambolle(noisy, weight=0.05, eps=1e-9, max_num_iter=2000)
    assert np.abs(denoisers.TotalVariation(0.5).denoise(noisy, 0.1).mean - reference).max() < 0.005


@pytest.mark.parametrize("solver", ["amp", "vamp"])
@pytest.mark.parametrize(
    "denoiser", [*IMAGE_DENOISERS, lambda noisy, sigma: denoise_tv_chambolle(noisy, weight=0.7 * sigma)]
)
def test_image_denoiser_has_calibrated_variance(denoiser, solver, photo):
    A = operators.ModulatedFourier.random(photo.shape, 0.17)
    result = ampkit.recover(A.forward(photo), A, denoiser, solver=solver)
    error = np.mean((result.mean - photo) ** 2)
    assert error < 10**-2.5
    assert (
        (0.5 if solver == "vamp" else 0.25) < result.variance.mean() / error < 2
    )  # AMP misjudges σ on orthogonal rows.


@pytest.mark.parametrize("solver", ["amp", "vamp"])
@pytest.mark.parametrize(
    "denoiser",
    [denoisers.SoftThreshold(), denoisers.BlockSoftThreshold(8), denoisers.JamesStein(8), denoisers.TotalVariation()],
)
def test_denoiser_recovers_block_signal(denoiser, solver, rng, error_db):
    x, A = np.repeat(priors.GaussBernoulli(0.1).sample(100, rng), 8), operators.random_matrix(440, 800, seed=rng)
    assert error_db(ampkit.recover(A @ x, A, denoiser, solver=solver).mean, x) < -35


def test_sigma_estimate_requires_onsager_term(photo):
    A, worst = operators.ModulatedFourier.random(photo.shape, 0.17), {}
    for solver in ("auto", "no-onsager"):
        steps = []
        ampkit.recover(
            A.forward(photo), A, denoisers.NonLocalMeans(), solver=solver, callback=steps.append, max_iterations=8
        )
        worst[solver] = max(abs(step.sigma[0] / np.std(step.noisy[0] - photo) - 1) for step in steps)
    assert worst["auto"] < 0.06 < 0.12 < worst["no-onsager"]


@pytest.mark.parametrize("kind", [operators.DCT, operators.ModulatedFourier])
def test_image_denoiser_learns_noise(kind, photo, rng):
    A = kind.random(photo.shape, 0.9 if kind is operators.DCT else 0.3)
    y = A.forward(photo)
    y = y + 0.1 * (
        rng.standard_normal(len(y))
        if kind is operators.DCT
        else rng.standard_normal((len(y), 2)) @ [0.5**0.5, 0.5**0.5 * 1j]
    )
    result = ampkit.recover(y, A, denoisers.NonLocalMeans())
    assert result.noise_var == pytest.approx(0.01, rel=0.3)
    assert 0.5 < result.variance.mean() / np.mean((result.mean - photo) ** 2) < 2


@pytest.mark.parametrize("denoiser", IMAGE_DENOISERS[::2])
def test_image_denoiser_accepts_color_complex_and_scaled_images(denoiser, photo, error_db):
    color = data.astronaut()[80:144, 180:260] / 255
    A = operators.ModulatedFourier.random(color.shape, 0.2, channel_axis=-1)
    assert error_db(ampkit.recover(A.forward(np.stack([color, color[::-1]])), A, denoiser).mean[1], color[::-1]) < -22
    phased = photo * np.exp(1j * np.linspace(0, 3, photo.shape[1]))
    A = operators.ModulatedFourier.random(photo.shape, 0.3, complex_signal=True)
    errors = [
        error_db(ampkit.recover(A.forward(scale * phased), A, denoiser).mean / scale, phased)
        for scale in (1, 65535, 1e-7)
    ]
    assert max(errors) < -21
    assert np.ptp(errors) < 0.1
    with pytest.raises(ValueError, match="channel_axis"):
        denoiser.denoise(color, 0.1)


@pytest.mark.parametrize("denoiser", IMAGE_DENOISERS)
@pytest.mark.parametrize("shape", [(1, 1), (2, 3), (5, 40), (31, 17)])
@pytest.mark.parametrize("level", [0.0, 0.7])
def test_image_denoiser_recovers_constant_and_tiny_images(denoiser, shape, level):
    A = operators.ModulatedFourier.random(shape, 0.7)
    result = ampkit.recover(A.forward(np.full(shape, level)), A, denoiser)
    assert result.converged
    np.testing.assert_allclose(result.mean, level, atol=1e-4)


def test_image_denoiser_is_invariant_to_offset(photo):
    A = operators.ModulatedFourier.random(photo.shape, 0.17)
    errors = [
        np.mean((ampkit.recover(A.forward(x), A, IMAGE_DENOISERS[0]).mean - x) ** 2) for x in (photo, photo + 100)
    ]
    assert errors[1] < 1.3 * errors[0]


def test_image_denoiser_is_calibrated_on_mask(photo):
    mask = operators.Mask.random(photo.shape, 0.4)
    result = ampkit.recover(mask.forward(photo), mask, denoisers.NonLocalMeans())
    error = np.mean((result.mean - photo) ** 2)
    assert error < 10**-2.4
    assert 0.4 < result.variance.mean() / error < 2.5


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda x, _: x * np.nan, "returned NaN"), (lambda x, _: x[1:], "shape"), (lambda x, _: None, "shape")],
)
def test_function_rejects_invalid_result(function, message, sparse_problem):
    with pytest.raises(ValueError, match=f"denoiser <lambda>.*{message}"):
        ampkit.recover(*sparse_problem[:2], function)


@pytest.mark.parametrize("thread_safe", [False, True])
def test_function_calls_overlap_only_if_thread_safe(thread_safe, rng):
    active, active_counts, noisy = [], [], rng.standard_normal(8)

    def denoise(values, sigma):
        active.append(None)
        time.sleep(0.02)
        active_counts.append(len(active))
        active.pop()
        return values / 2

    denoise.thread_safe = thread_safe
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: denoisers.Function(denoise).denoise(noisy, 1.0), range(6)))
    assert (max(active_counts) > 1) == thread_safe


def test_function_may_modify_its_argument(rng):
    noisy = rng.standard_normal(8)
    noisy.flags.writeable = False
    in_place = denoisers.Function(lambda values, _: np.multiply(values, 0.5, out=values))
    np.testing.assert_allclose(in_place.denoise(noisy, 1.0).mean, noisy / 2)


@pytest.mark.parametrize("denoiser", [*IMAGE_DENOISERS, denoisers.SoftThreshold(), priors.SparseMixture()])
@pytest.mark.parametrize("scale", [2.0**-660, 2.0**500])
def test_denoise_is_scale_equivariant(denoiser, scale, photo):
    noisy, scaled = photo[:20, :24], scale * photo[:20, :24]
    scaled.flags.writeable = False
    expected = denoiser.denoise(noisy, 0.1).mean
    np.testing.assert_allclose(denoiser.denoise(scaled, 0.1 * scale).mean / scale, expected, atol=1e-5)
