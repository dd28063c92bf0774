"""Train one network of photo-best further, on a GPU if there is one.

    python tools/train_photo_best.py denoiser --data DATA --volumes VOLUMES --output FILE
    python tools/train_photo_best.py recurrent --data DATA --volumes VOLUMES --initial FILE --output FILE2
    python tools/calibrate_photo_best.py --data DATA --volumes VOLUMES --initial FILE2 --output FILE3

The same command resumes from FILE.checkpoint. Each validation prints a point of the learning curve.
"""

import argparse
import os
import time
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import torch

import ampkit
from ampkit.priors.checkpoints import open_checkpoint
from ampkit.priors.imaging.training.denoiser_task import DenoiserTask
from ampkit.priors.imaging.training.images import ImageSource
from ampkit.priors.imaging.training.noise import draw_denoising_batch
from ampkit.priors.imaging.training.recurrent_task import create_recurrent_task
from ampkit.priors.imaging.training.synthetic import draw_specimen
from ampkit.priors.imaging.training.task import TrainingData
from ampkit.priors.imaging.weights import CALIBRATION_PREFIX, DENOISER_PREFIX, select_weights
from ampkit.priors.trainer import Schedule, train_network

IS_CUDA = torch.cuda.is_available()
# MRIcron's templates, as Debian's mricron-data has them, or as .npy files where there is no NiBabel.
VOLUME_NAMES = "ch2", "ch2better", "inia19-t1-brain"
CARD = {
    "data": "705 photographs, 360 slices and 3 volumes of head scans, and synthetic images and volumes",
    "credit": (
        "BSDS500 (Arbeláez, Maire, Fowlkes and Malik); CID22 (Cloudinary, CC BY-SA 4.0); CLIC 2025 (Unsplash licence); "
        "sample volumes of MRIcron and NiiVue (Chris Rorden and contributors); for the initial weights, Berkeley crops "
        "prepared by Kai Zhang and others"
    ),
    "validation": "mean PSNR of the recurrent network, on held-out images behind random operators",
    "command": "python tools/train_photo_best.py recurrent --data DATA --volumes VOLUMES --output FILE",
}


def load_volume(directory, name):
    if (directory / f"{name}.npy").exists():
        return np.load(directory / f"{name}.npy")
    import nibabel

    volume = np.asarray(nibabel.load(directory / f"{name}.nii.gz").dataobj, np.float32)
    core = tuple(slice(length // 8, -length // 8) for length in volume.shape)
    return (255 * volume[core] / volume.max()).astype(np.uint8)


def load_source(directory, real_volumes, synthetic_count, seed):
    photos, scans = (
        [cv2.imread(str(path))[..., ::-1].copy() for path in sorted((directory / name).iterdir())]
        for name in ("photos", "scans")
    )
    rng = np.random.default_rng(seed)
    synthetic = [draw_specimen(rng, (72, 72, 72)) for _ in range(synthetic_count)]
    return ImageSource(photos, scans, synthetic + real_volumes * (synthetic_count // 6))


def create_task(arguments, arrays):
    directory = arguments.data / "images" / "training"
    volumes = [load_volume(arguments.volumes, name) for name in VOLUME_NAMES]
    training = load_source(directory / "train", volumes, 60, arguments.seed)
    validation = load_source(directory / "validation", [], 12, 0)
    worker_count = max(os.cpu_count() - 2, 1) if IS_CUDA else 0
    if arguments.network == "denoiser":
        size, count = (96, 64) if IS_CUDA else (64, 14)
        data = TrainingData(
            partial(draw_denoising_batch, source=training, size=size, count=count),
            partial(draw_denoising_batch, source=validation, size=64, count=20),
            10,
            arguments.seed,
            worker_count,
        )
        return DenoiserTask(select_weights(arrays, DENOISER_PREFIX), data)
    return create_recurrent_task(select_weights(arrays, ""), training, validation, 10, arguments.seed, worker_count)


def print_validations(task):
    compute_error = task.compute_validation_error
    start_time = time.monotonic()

    def compute_and_print_error():
        error = compute_error()
        figures = ", ".join(f"{name} {value:.2f}" for name, value in task.figures.items())
        step_count = int(task.optimizer.get_step_count())
        print(f"{time.monotonic() - start_time:.0f} s, step {step_count}: {figures}", flush=True)
        return error

    task.compute_validation_error = compute_and_print_error
    return task


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("network", choices=["denoiser", "recurrent"])
    parser.add_argument("--data", type=Path, required=True, help="a directory with images/training/")
    parser.add_argument("--volumes", type=Path, required=True, help="a directory with MRIcron's templates")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--initial", default="photo-best", help="a prior to start from")
    parser.add_argument("--seconds", type=float, default=3600)
    parser.add_argument("--learning-rate", type=float, default=4e-4)
    parser.add_argument("--validations", type=int, default=8)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    torch.set_flush_denormal(True)

    prior = ampkit.load_prior(arguments.initial)
    schedule = Schedule(10**9, arguments.learning_rate, arguments.seconds, arguments.validations)
    task = print_validations(create_task(arguments, prior.arrays))
    identity = arguments.network, arguments.seed, prior.arrays
    with open_checkpoint(f"{arguments.output}.checkpoint", lambda: identity) as checkpoint:
        weights = train_network(lambda: task, schedule, checkpoint, False)
    prefix = DENOISER_PREFIX if arguments.network == "denoiser" else ""
    arrays = prior.arrays | {prefix + name: values.astype(np.float16) for name, values in weights.items()}
    if arguments.network == "recurrent":  # Its calibration must be fitted again.
        arrays = {name: values for name, values in arrays.items() if not name.startswith(CALIBRATION_PREFIX)}
    card = prior.facts["card"] | CARD
    if arguments.network == "recurrent":
        card["error"] = {"all operators": f"{task.figures['PSNR']:.2f} dB"}
    prior.restore(prior.facts | {"card": card}, arrays).save(arguments.output)


if __name__ == "__main__":
    main()
