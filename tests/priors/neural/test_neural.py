from contextlib import contextmanager

import numpy as np
import pytest

import ampkit
from ampkit import denoisers, operators, priors

torch = pytest.importorskip("torch")


@contextmanager
def use_double_precision():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def test_neural_names_missing_extra(monkeypatch):
    monkeypatch.setattr("ampkit.priors.neural.prior.has_torch", lambda: False)
    with pytest.raises(ImportError, match="'neural' extra"):
        priors.Neural()


@pytest.mark.parametrize("shape", [(784,), (28, 28)])
@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, use_double_precision, lambda: torch.autocast("cpu")]
)
def test_neural_ignores_global_torch_state(context, shape, digits):
    X, A = digits[:20].reshape(-1, *shape), operators.random_matrix(100, 784)

    def fit_and_recover():
        prior = priors.Neural(widths=(8, 8), steps=4, batch_size=4).fit(X)
        return prior.arrays, ampkit.recover(A @ X[0].ravel(), A, prior, solver="amp", max_iterations=2).mean

    expected = fit_and_recover()
    with context():
        np.testing.assert_equal(fit_and_recover(), expected)


def test_neural_denoises_other_image_size(digits, rng):
    prior, wide = priors.Neural(widths=(8, 8), steps=100, batch_size=8).fit(digits[:60]), np.hstack(digits[60:63])[:27]
    assert np.mean((prior.denoise(wide + 0.2 * rng.standard_normal(wide.shape), 0.2).mean - wide) ** 2) < 0.01


def test_mnist_best_beats_rbm_and_flags_other_signals(digits, photo, rng):
    A, x = operators.random_matrix(78, 784, seed=rng), digits[:16].reshape(16, -1)
    best, rbm = (ampkit.recover(x @ A.T, A, name, noise_var=1e-8) for name in ("mnist-best", "mnist-grbm"))
    assert np.mean((best.mean - digits[:16]) ** 2) < 0.5 * np.mean((rbm.mean - digits[:16]) ** 2)
    assert "does not fit" not in best.status
    assert ampkit.recover(A @ photo[20:48, 10:38].ravel(), A, "mnist-best", noise_var=1e-8).status == "does not fit"


def test_photo_best_beats_nonlocal_means_at_any_scale(photo, error_db):
    image = photo[:63, :77]
    A = operators.ModulatedFourier.random(image.shape, 0.17)
    errors = [
        error_db(ampkit.recover(A.forward(image * scale), A, "photo-best").mean / scale, image) for scale in (1, 65535)
    ]
    assert errors[0] == pytest.approx(errors[1], abs=0.1)
    assert errors[0] < error_db(ampkit.recover(A.forward(image), A, denoisers.NonLocalMeans()).mean, image) - 0.5
