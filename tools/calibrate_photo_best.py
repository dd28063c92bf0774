"""The last stage of photo-best's training: fit the level of its variance on whole recoveries of training images.

    python tools/calibrate_photo_best.py --data DATA --volumes VOLUMES --initial FILE --output FILE2

It prints the spread of MSE over variance on a fifth of the problems, which it holds out.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import torch
from scipy import fft, ndimage, signal
from train_photo_best import VOLUME_NAMES, load_source, load_volume

import ampkit
from ampkit import imaging, operators
from ampkit.priors.imaging import calibration
from ampkit.priors.imaging.run import ImageRun
from ampkit.priors.imaging.training import sensors
from ampkit.priors.imaging.training.images import CAMERA, MICROSCOPE, SCANNER
from ampkit.priors.imaging.training.noise import draw_photon_noise
from ampkit.priors.imaging.training.synthetic import draw_log_uniform
from ampkit.priors.imaging.weights import CALIBRATION_PREFIX, CALIBRATION_SHAPES

SIDES = 96, 128, 128, 160, 192
MAX_PSNR = 50  # A recovery that is all but exact says nothing of the level.


def add_noise(rng, values, noiseless_share, high=0.05):
    return values + (rng.random() >= noiseless_share) * draw_log_uniform(rng, 0.003, high) * rng.standard_normal(
        values.shape
    )


def draw_blur(rng, source, side):
    plane_count = 3 if rng.random() < 0.08 else 1
    stride = 2 if rng.random() < 0.2 else 1
    scene = source.draw_planes(rng, side + 32, plane_count, CAMERA)[:plane_count]
    psf = sensors.draw_blur_kernel(rng, 3.5 / stride)
    if stride == 1 and rng.random() < 0.2:  # Uniform motion, whose transfer function has lines of zeros.
        angle = rng.uniform(0, np.pi)
        end = np.rint(rng.uniform(1.5, 7) * np.array([np.sin(angle), np.cos(angle)])).astype(int)
        psf = cv2.line(np.zeros((33, 33), np.float32), (16 - end).tolist(), (16 + end).tolist(), 1.0)
        psf /= psf.sum()
    truth = scene[:, 16:-16, 16:-16]
    is_open = stride > 1 or rng.random() < 0.5
    blurred = signal.fftconvolve(
        scene if is_open else np.pad(truth, ((0, 0), (16, 16), (16, 16)), "wrap"), psf[None], "valid"
    )
    frame = add_noise(rng, blurred[:, ::stride, ::stride], 0.03)
    return truth, partial(imaging.deconvolve, frame, psf, "open" if is_open else "periodic", stride, 0)


def draw_photon_blur(rng, source, side):
    truth = source.draw_planes(rng, side, 1, MICROSCOPE)[0].clip(0)
    truth = ndimage.gaussian_filter(truth, rng.uniform(0, 1.5), mode="wrap")
    psf = sensors.draw_microscope_kernel(rng)
    blurred = signal.fftconvolve(np.pad(truth, 16, "wrap"), psf, "valid").clip(0)
    baseline = rng.random()
    frame = baseline + blurred + draw_photon_noise(rng, blurred, 3)[0]
    return baseline + truth, partial(imaging.deconvolve, frame, psf, "periodic")


def draw_mask(rng, source, side):
    truth = source.draw_planes(rng, side, 1, CAMERA)[0]
    is_missing = sensors.draw_pixel_weights(rng, side, 1).reshape(side, side) < 0.5
    is_missing[0, :2] = True, False
    return truth, partial(imaging.inpaint, add_noise(rng, truth, 0.6), is_missing)


def measure_directly(rng, truth, operator):
    y = operator.forward(truth)
    y = add_noise(rng, y.view(y.real.dtype), 0.6, 0.03).astype(y.real.dtype).view(y.dtype)
    return truth, lambda prior: ampkit.recover(y, operator, prior)


def draw_blocks(rng, source, side):
    block_side = int(rng.integers(16, 36))
    row_count = int(draw_log_uniform(rng, 0.06, 0.5) * block_side**2)
    matrix = np.linalg.qr(rng.standard_normal((block_side**2, row_count)))[0].T
    operator = operators.Blockwise(matrix, (side, side), (block_side, block_side))
    return measure_directly(rng, source.draw_planes(rng, side, 1, CAMERA)[0], operator)


def draw_transform(rng, source, side):
    if rng.random() < 0.5:
        is_kept = np.add.outer(np.arange(side), np.arange(side)) < side * rng.uniform(0.25, 0.8)
        return measure_directly(rng, source.draw_planes(rng, side, 1, CAMERA)[0], operators.DCT((side, side), is_kept))
    operator = operators.Fourier((side, side), sensors.draw_kspace_density(rng, side, 0.25) > 0)
    return measure_directly(rng, source.draw_planes(rng, side, 1, SCANNER)[0], operator)


def draw_ct(rng, source, side):
    radius = np.hypot(*(np.indices((side, side)) - side // 2))
    truth = source.draw_planes(rng, side, 1, SCANNER)[0].clip(0) * np.clip(side / 2 - 3 - radius, 0, 1)
    view_count = int(draw_log_uniform(rng, 0.1, 1.2) * side)
    angles = np.arange(view_count) / view_count * np.pi * (1 if rng.random() < 0.85 else rng.uniform(0.55, 0.9))
    sinogram = operators.Radon(side, angles).forward(truth).reshape(view_count, side)
    noisy = sinogram + sinogram.max() * draw_log_uniform(rng, 0.002, 0.03) * rng.standard_normal(sinogram.shape)
    return truth, partial(imaging.reconstruct_ct, noisy, angles, side // 2)


def draw_mri(rng, source, side):
    real, imaginary, _ = source.draw_planes(rng, side, 2, SCANNER)
    positions = np.add.outer(np.linspace(-1, 1, side), 1j * np.linspace(-1, 1, side))
    maps = 1 / (positions - rng.uniform(1.5, 2.2) * np.exp(2j * np.pi * np.arange(6) / 6)[:, None, None])
    maps /= np.linalg.norm(maps, axis=0)
    mask = fft.fftshift(sensors.draw_kspace_density(rng, side, 0.7) > 0)
    kspace = operators.Sense(maps).forward(real + 1j * imaginary).reshape(maps.shape).astype(complex)
    return real + 1j * imaginary, partial(
        imaging.reconstruct_mri, add_noise(rng, kspace.view(float), 0).view(complex) * mask, mask, maps
    )


def draw_volume(rng, source, side):
    volume = source.volumes[rng.integers(len(source.volumes))]
    starts = rng.integers(np.subtract(volume.shape, 40))
    truth = volume[tuple(slice(start, start + length) for start, length in zip(starts, (24, 40, 40), strict=True))]
    truth = truth / (truth.max() + 1e-9)
    optics = {"numerical_aperture": rng.uniform(0.9, 1.3), "wavelength": 0.52, "refractive_index": 1.4}
    psf = imaging.compute_psf(truth.shape, (rng.uniform(0.15, 0.4), *[rng.uniform(0.06, 0.13)] * 2), **optics)
    blurred = (
        operators.Convolution(psf / psf.sum(), truth.shape, "periodic").forward(truth).reshape(truth.shape).clip(0)
    )
    return truth, partial(imaging.deconvolve, blurred + draw_photon_noise(rng, blurred, 20)[0], psf, "periodic")


SHARES = {
    draw_blur: 0.27,
    draw_photon_blur: 0.2,
    draw_mask: 0.13,
    draw_blocks: 0.11,
    draw_transform: 0.11,
    draw_ct: 0.1,
    draw_mri: 0.055,
    draw_volume: 0.025,
}


@cache
def load_inputs(data, volumes, initial):
    real_volumes = [load_volume(volumes, name) for name in VOLUME_NAMES]
    return load_source(data / "images" / "training" / "train", real_volumes, 18, 2), ampkit.load_prior(initial)


def run_problem(paths, seed):
    """Return the kind of a random problem, the log of its MSE over its uncalibrated variance, and its features."""
    source, prior = load_inputs(*paths)
    rng = np.random.default_rng(seed)
    kind = rng.choice(len(SHARES), p=list(SHARES.values()))
    truth, recover = list(SHARES)[kind](rng, source, int(rng.choice(SIDES)))
    features = []

    def record_features(_, run):
        features.append(calibration.compute_features(run.summarize()))
        return 1.0

    if not np.ptp(abs(truth)) > 0.05:
        return None
    with (
        mock.patch.object(type(prior), "compute_variance_factor", record_features),
        mock.patch.object(ImageRun, "add_peak_variance", lambda _, mean, variance: variance),  # That comes on top.
    ):
        result = recover(prior=prior)
    mse = np.mean(abs(result.mean - truth) ** 2)
    if len(features) != 1 or not result.converged or mse < 10 ** (-MAX_PSNR / 10) * abs(truth).max() ** 2:
        return None
    return np.array([kind, np.log(mse / result.variance.mean()), *features[0]])


def fit_weights(features, targets):
    """Minimise a Huber loss, with weight decay. The result takes features that are not standardised."""
    mean = features.mean(0)
    std = features.std(0) + 0.1
    generator = torch.Generator().manual_seed(0)
    shapes = CALIBRATION_SHAPES.values()
    weights = [(0.2 * torch.randn(shape, generator=generator).double()).requires_grad_() for shape in shapes]
    optimizer = torch.optim.Adam(weights, 0.02)
    inputs = torch.from_numpy((features - mean) / std)
    for _ in range(1500):
        predicted = torch.tanh(inputs @ weights[0].T + weights[1]) @ weights[2][0] + weights[3]
        loss = torch.nn.functional.huber_loss(predicted, torch.from_numpy(targets), reduction="sum", delta=0.4)
        optimizer.zero_grad()
        (loss + 0.5 * (weights[0].square().sum() + weights[2].square().sum())).backward()
        optimizer.step()
    matrix, bias, *output = (weight.detach().numpy() for weight in weights)
    return dict(zip(CALIBRATION_SHAPES, [matrix / std, bias - matrix @ (mean / std), *output], strict=True))


def describe_ratios(log_ratios):
    low, median, high = np.exp(np.quantile(log_ratios, [0.1, 0.5, 0.9]))
    return f"{median:.2f} ({low:.2f} to {high:.2f}), {np.mean(abs(log_ratios) < np.log(2)):.0%} within a factor of 2"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="a directory with images/training/")
    parser.add_argument("--volumes", type=Path, required=True, help="a directory with MRIcron's templates")
    parser.add_argument("--initial", default="photo-best")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--problems", type=int, default=1600)
    parser.add_argument("--workers", type=int, default=1)
    arguments = parser.parse_args()
    run = partial(run_problem, (arguments.data, arguments.volumes, arguments.initial))
    with ProcessPoolExecutor(arguments.workers) as pool:
        rows = np.array([row for row in pool.map(run, range(arguments.problems)) if row is not None])
    np.save(arguments.output.with_suffix(".npy"), rows)
    targets = rows[:, 1]
    features = rows[:, 2:]

    is_held_out = np.arange(len(rows)) % 5 == 0
    weights = fit_weights(features[~is_held_out], targets[~is_held_out])
    factors = [calibration.predict_variance_factor(weights, row) for row in features[is_held_out]]
    print("held out, before:", describe_ratios(targets[is_held_out]))
    print("held out, after:", describe_ratios(targets[is_held_out] - np.log(factors)))
    prior = ampkit.load_prior(arguments.initial)
    arrays = {CALIBRATION_PREFIX + name: x.astype(np.float32) for name, x in fit_weights(features, targets).items()}
    prior.restore(prior.facts, prior.arrays | arrays).save(arguments.output)


if __name__ == "__main__":
    main()
