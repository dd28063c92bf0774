from pathlib import Path

import imageio.v3 as iio
import numpy as np
import pytest


def test_demo_digits_ranks_priors(run_command):
    errors = [row["mse"] for row in run_command("demo")["results"]]
    assert errors == sorted(errors, reverse=True)
    assert errors[2] < 0.0045
    assert Path("ampkit-digits.png").exists()


def test_demo_photo_recovers_given_image(run_command, photo):
    iio.imwrite("photo.png", np.rint(255 * photo).astype(np.uint8))
    assert run_command("demo photo photo.png")["results"][0]["psnr_db"] > 28
    assert Path("ampkit-photo.png").exists()


@pytest.mark.parametrize("kind", ["mri", "ct", "volume"])
def test_demo_instrument_beats_baseline(run_command, kind):
    report = run_command(f"demo {kind}")
    assert report["results"][0]["psnr_db"] > report["baseline_psnr_db"] + 3
    assert iio.imread(f"ampkit-{kind}.png").std() > 10
