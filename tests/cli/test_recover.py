from pathlib import Path

import imageio.v3 as iio
import numpy as np
import pandas as pd
import pytest
from scipy.io import loadmat, savemat, wavfile
from skimage import data

import ampkit

VERSION_1_DIRECTORY = Path(__file__).parents[1] / "formats" / "1"


def test_recover_with_prior_trained_on_image_directory(run_command, digits):
    for directory, images in (("examples", digits[:400]), ("new", digits[400:404])):
        Path(directory).mkdir()
        for index, image in enumerate(images):
            iio.imwrite(f"{directory}/{index}.png", np.rint(255 * image).astype(np.uint8))
    assert run_command("train examples -o prior.safetensors --family mixture")["shape"] == [28, 28]
    assert run_command("info prior.safetensors")["family"] == "GaussianMixture"
    assert run_command("measure new -o y.npz --rate 0.2")["measurements"] == 157
    report = run_command("recover y.npz --prior prior.safetensors -o result.npz --picture result.png")
    assert report["status"] == {"converged": 4}
    assert iio.imread("result.png").std() > 10
    mean, scores = np.load("result.npz")["mean"], run_command("evaluate result.npz new --picture truth.png")
    assert scores["mse"] == pytest.approx(np.mean((mean - digits[400:404]) ** 2))
    assert scores["correlation"] > 0.85
    low, high = run_command("recover y.npz --prior prior.safetensors -o digit.png").get("value_range", (0, 1))
    np.testing.assert_allclose(
        low + iio.imread("digit-3.png") / 65535 * (high - low), mean[3].clip(low, high), atol=1e-4
    )


@pytest.mark.parametrize(
    ("operator", "suffix"), [("fourier", "mat"), ("dct", "h5"), ("hadamard", "npz"), ("mask", "mat")]
)
def test_recover_uses_stored_operator(run_command, operator, suffix):
    iio.imwrite("face.png", data.astronaut()[80:144, 180:244])
    run_command(f"measure face.png --operator {operator} --rate 0.4 --noise-var 1e-5 -o y.{suffix}")
    run_command(f"recover y.{suffix} --prior total-variation -o x.{suffix}")
    assert run_command(f"evaluate x.{suffix} face.png")["psnr_db"] > 24


def test_recover_and_recover_file_use_stored_channel(run_command, sparse_problem):
    np.savetxt("x.csv", sparse_problem[2])
    run_command("measure x.csv --rate 0.7 --channel quantizer:4,-0.5,0.5 -o y.h5")
    run_command("recover y.h5 -o x.npz")
    assert run_command("evaluate x.npz x.csv")["error_db"] < -25
    for source in ("y.h5", "y.h5:y"):
        ampkit.recover_file(source, ampkit.io.read_operator("y.h5"), "api.npz")
        np.testing.assert_array_equal(np.load("api.npz")["mean"], np.load("x.npz")["mean"])


def test_recover_reads_and_writes_matlab_files(run_command, sparse_problem):
    y, A, x = sparse_problem
    savemat("scan.mat", {"y": y[:, None], "Phi": A})
    assert "(y, Phi)" in run_command("recover scan.mat --matrix scan.mat:Phi -o x.mat", 2)
    run_command("recover scan.mat:y --matrix scan.mat:Phi -o x.mat --picture x.svg")
    result = loadmat("x.mat", squeeze_me=True)
    np.testing.assert_allclose(result["mean"], x, atol=1e-4)
    assert result["status"] == "converged"


def test_recover_exits_3_without_convergence(run_command, sparse_problem):
    np.savez("scan.npz", y=sparse_problem[0], A=sparse_problem[1])
    report = run_command("recover scan.npz:y --matrix scan.npz:A -o x.npz --max-iterations 2", 3)
    assert report["status"] == {"step limit": 1}


@pytest.mark.parametrize("scale", [200, -3, 1e-6])
def test_recover_to_png_preserves_values(run_command, scale):
    image = scale * np.linspace(0, 1, 64).reshape(8, 8)
    np.savez("scan.npz", A=np.eye(64), y=image.ravel())
    line = f"recover scan.npz:y --matrix scan.npz:A --shape 8x8 --basis dct --noise-var {1e-10 * scale**2} -o x.png"
    low, high = run_command(line)["value_range"]
    np.testing.assert_allclose(low + iio.imread("x.png") / 65535 * (high - low), image, atol=1e-3 * abs(scale))


@pytest.mark.parametrize("suffix", ["npz", "mat", "h5"])
def test_recover_and_evaluate_read_version_1_files(run_command, suffix):
    """These files were written by format version 1, and must never be regenerated."""
    directory = VERSION_1_DIRECTORY
    run_command(f"recover {directory}/measurements.{suffix} --prior {directory}/GRBM.safetensors -o x.npz")
    assert run_command(f"evaluate {directory}/result.{suffix} {directory}/truth.csv")["error_db"] < -20
    assert run_command(f"evaluate x.npz {directory}/truth.csv")["error_db"] < -20


@pytest.mark.parametrize("family", ["GRBM", "SupportRBM", "Factorized", "GaussianMixture", "Neural"])
def test_version_1_priors_denoise_unchanged(family):
    if family == "Neural":
        pytest.importorskip("torch")
    prior = ampkit.load_prior(VERSION_1_DIRECTORY / f"{family}.safetensors")
    actual = prior.denoise(np.loadtxt(VERSION_1_DIRECTORY / "truth.csv", delimiter=","), 0.3).mean
    np.testing.assert_allclose(actual, np.load(VERSION_1_DIRECTORY / "denoised.npz")[family], atol=0.02)


def test_recover_requires_order_for_matlab_image(run_command, rng):
    image, A = rng.standard_normal((4, 6)), rng.standard_normal((48, 24))
    savemat("scan.mat", {"A": A, "y": A @ image.ravel("F"), "x": image.ravel("F"), "image": image})
    line = "recover scan.mat:y --matrix scan.mat:A --shape 4x6 --noise-var 1e-12 -o x.npz"
    assert "--order F" in run_command(line, 2)
    run_command(f"{line} --order F", (0, 3))
    np.testing.assert_allclose(np.load("x.npz")["mean"], image, atol=1e-4)
    assert run_command("evaluate x.npz scan.mat:x --order F")["mse"] < 1e-8
    run_command(f"{line} --order c", (0, 3))
    np.testing.assert_allclose(np.load("x.npz")["mean"].ravel(), image.ravel("F"), atol=1e-4)

    for signal in ("scan.mat:image", "scan.mat:x --shape 4x6"):
        assert "--order F" in run_command(f"measure {signal} --matrix scan.mat:A -o y.mat", 2)
        run_command(f"measure {signal} --matrix scan.mat:A -o y.mat --order F")
        np.testing.assert_allclose(loadmat("y.mat")["y"].ravel(), A @ image.ravel("F"))
        run_command("recover y.mat -o x.npz", (0, 3))
        np.testing.assert_allclose(np.load("x.npz")["mean"], image, atol=1e-4)


def test_recover_to_csv_keeps_column_names_as_text(run_command, rng):
    A, x = rng.standard_normal((40, 3)), np.array([[1.0, 0, -2], [0, 3, 0.5]])
    np.savetxt("A.csv", A, delimiter=",", header="age,=1+1,height", comments="")
    np.savetxt("y.csv", A @ x.T + 0.01 * rng.standard_normal((40, 2)), delimiter=",", header="@left,right", comments="")
    for output in ("x.npz", "x.csv"):
        run_command(f"recover y.csv --matrix A.csv -o {output}", (0, 3))
    table, result = pd.read_csv("x.csv"), np.load("x.npz")
    assert table["signal"].tolist() == 3 * ["'@left"] + 3 * ["right"]
    assert table["entry"].tolist() == 2 * ["age", "'=1+1", "height"]
    np.testing.assert_allclose(table["mean"], x.ravel(), atol=0.02)
    np.testing.assert_allclose(table["std"], np.sqrt(result["variance"]).ravel())


@pytest.fixture
def chord():
    return 12000 * np.sin(np.outer(np.arange(1500), [0.21, 0.33]) + np.arange(2)).sum(1)


def test_recover_restores_clipped_wav(run_command, chord):
    clipped = np.rint(np.stack([chord, -chord], 1)).clip(-18000, 18000).astype(np.int16)
    wavfile.write("a.wav", 8000, clipped)
    assert run_command("recover a.wav --channel clipping --window 512 -o b.wav", (0, 3))["signals"] == 2
    sample_rate, restored = wavfile.read("b.wav")
    assert (sample_rate, restored.shape) == (8000, clipped.shape)
    assert np.std(32768 * restored[:, 0] - chord) < 0.2 * np.std(clipped[:, 0] - chord)


def test_recover_fills_masked_samples_of_recording(run_command, chord):
    is_missing = abs(np.arange(len(chord)) - 700) < 10
    np.savez("a.npz", y=np.where(is_missing, 0, chord), mask=is_missing)
    run_command("recover a.npz:y --mask a.npz:mask --window 512 -o b.npz --picture b.png", (0, 3))
    np.testing.assert_allclose(np.load("b.npz")["mean"], chord, atol=500)
    assert "no missing samples" in run_command("recover a.npz:y --window 512 -o b.npz", 2)
    assert "excludes --basis" in run_command("recover a.npz:y --window 512 --basis dct -o b.npz", 2)
    assert "no sample rate" in run_command("recover a.npz:y --window 512 -o b.wav", 2)
