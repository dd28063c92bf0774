"""Train photo-best further, on a GPU if there is one: python tools/train_photo_best.py --data DATA --output FILE.

FILE is a prior, rewritten at each validation. To resume, pass it as --initial.
"""

import argparse
import os
import time
from pathlib import Path

import cv2
import numpy as np
import torch

import ampkit
from ampkit.priors.imaging.training import Trainer, initialize_weights
from ampkit.priors.imaging.training_images import ImageSource
from ampkit.priors.imaging.training_problems import BatchLayout

CPU_LAYOUT, GPU_LAYOUT = BatchLayout(64, 5, 2, 0, 1), BatchLayout(128, 24, 6, 1, 4)
WARM_UP_STEPS = 30
DECAY_SHARE = 0.9  # The learning rate falls linearly over this last share of the time.
VALIDATION_COUNT, VALIDATION_BATCH_COUNT, VALIDATION_PASS_COUNT = 8, 8, 8
CREDIT = (
    "BSDS500 (Arbeláez, Maire, Fowlkes and Malik); CID22 (Cloudinary, CC BY-SA 4.0); CLIC 2025 (Unsplash licence); "
    "sample volumes of MRIcron and NiiVue (Chris Rorden and contributors); for the initial weights, Berkeley crops "
    "prepared by Kai Zhang and others"
)


def load_source(directory):
    photos, scans = (
        [cv2.imread(str(path))[..., ::-1].copy() for path in sorted((directory / name).iterdir())]
        for name in ("photos", "scans")
    )
    return ImageSource(photos, scans)


def save_prior(path, weights, figures):
    card = {
        "data": "705 photographs, 360 slices of head scans and synthetic images, behind random operators",
        "credit": CREDIT,
        "validation": f"mean PSNR after {VALIDATION_PASS_COUNT} passes, on held-out images behind random operators",
        "error": {"all operators": f"{figures[f'pass {VALIDATION_PASS_COUNT}']:.2f} dB"},
        "command": "python tools/train_photo_best.py --data DATA --output FILE",
    }
    facts = {"shape": [CPU_LAYOUT.size] * 2, "unit": 1.0, "offset": 0.0, "card": card}
    arrays = {name: values.astype(np.float16) for name, values in weights.items()}
    arrays |= {name: values for name, values in ampkit.load_prior("photo-best").arrays.items() if name not in arrays}
    ampkit.priors.ImagePrior().restore(facts, arrays).save(path)


def create_trainer(arguments):
    is_random = arguments.initial == "random"
    weights = initialize_weights(arguments.seed)
    if not is_random:
        weights = {name: ampkit.load_prior(arguments.initial).arrays[name] for name in weights}
    source = load_source(arguments.data / "images" / "training" / "train")
    if torch.cuda.is_available():
        torch.backends.cudnn.benchmark = True
        worker_count = max(os.cpu_count() - 4, 1)
        return Trainer(weights, source, GPU_LAYOUT, torch.device("cuda"), torch.bfloat16, arguments.seed, worker_count)
    torch.set_flush_denormal(True)
    return Trainer(weights, source, CPU_LAYOUT, torch.device("cpu"), torch.float32, arguments.seed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a directory with images/training/")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--initial", default="photo-best", help='a prior to start from, or "random"')
    parser.add_argument("--seconds", type=float, default=3600)
    parser.add_argument("--learning-rate", type=float, default=4e-4)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    torch.manual_seed(arguments.seed)
    trainer = create_trainer(arguments)
    held_out = load_source(arguments.data / "images" / "training" / "validation")
    validation_batches = trainer.draw_validation_batches(held_out, VALIDATION_BATCH_COUNT)

    start_time, step, progress, validation_index = time.monotonic(), 0, 0.0, 1
    while progress < 1:
        step += 1
        loss = trainer.train_step(arguments.learning_rate * min(1, step / WARM_UP_STEPS, (1 - progress) / DECAY_SHARE))
        if step % 20 == 0:
            loss.item()  # Keeps the host's clock close to the device's.
        progress = (time.monotonic() - start_time) / arguments.seconds
        if progress * VALIDATION_COUNT >= validation_index:
            validation_index += 1
            figures = trainer.validate(validation_batches, VALIDATION_PASS_COUNT)
            print(f"step {step}:", ", ".join(f"{name} {value:.2f}" for name, value in figures.items()), flush=True)
            save_prior(arguments.output, trainer.get_weights(), figures)


if __name__ == "__main__":
    main()
