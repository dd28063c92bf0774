import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("cv2")

import numpy as np  # noqa: E402

import ampkit  # noqa: E402
from ampkit.priors.imaging.training import noise, problems  # noqa: E402
from ampkit.priors.imaging.training.images import ImageSource  # noqa: E402
from ampkit.priors.imaging.training.operators import build_groups  # noqa: E402
from ampkit.priors.imaging.training.recurrent_task import LinearStep, create_recurrent_task  # noqa: E402
from ampkit.priors.imaging.training.synthetic import draw_specimen  # noqa: E402
from ampkit.priors.imaging.weights import select_weights  # noqa: E402

LAYOUT = problems.BatchLayout(64, 20, 12, 1, 2)


@pytest.fixture(scope="module")
def source(photo):
    return ImageSource([photo], [photo], [draw_specimen(np.random.default_rng(0), (24, 24, 24))])


@pytest.fixture(scope="module")
def batch(source):
    task = create_recurrent_task(select_weights(ampkit.load_prior("photo-best").arrays, ""), source, source, 1, 0)
    raw = problems.draw_batch(np.random.default_rng(0), source, [LAYOUT])
    return task.prepare_batch({name: torch.from_numpy(values).to(task.device) for name, values in raw.items()})


def test_denoising_problems_state_their_noise(source, rng):
    batch = noise.draw_denoising_batch(rng, source, 64, 60)
    errors = (batch["noisy"][:, 1] - batch["clean"]) / batch["std"]
    assert abs(np.log(errors.std((1, 2)))).max() < 0.3
    correlations = np.mean(errors[:, 1:] * errors[:, :-1], (1, 2)) / errors.var((1, 2))
    np.testing.assert_allclose(correlations, batch["row_correlation"].ravel(), atol=0.15)
    assert set(batch["kind"].ravel()) >= {0, 1, 2, 4}


@pytest.mark.parametrize("index", range(3))
def test_operator_group_has_adjoint_unit_gain_and_stated_noise(batch, index):
    group = build_groups(batch)[index]
    probe, signal, y = batch["probe"][group.rows], batch["signal"][group.rows], batch[f"y{index}"]
    measured, backprojected = group.apply(probe), group.apply_adjoint(y)
    difference = (measured * y.conj()).real.sum() - (probe * backprojected).sum()
    assert abs(difference) < 1e-5 * backprojected.norm() * probe.norm()
    gain = group.sum_per_problem(measured.abs() ** 2) / probe.square().sum((1, 2, 3), keepdim=True)
    assert 0.8 < gain.median() < 1.25
    noise_var = group.sum_per_problem((y - group.apply(signal)).abs() ** 2) / batch["measurement_count"][group.rows]
    torch.testing.assert_close(noise_var.sqrt(), batch["true_noise_std"][group.rows], rtol=0.2, atol=0)


def test_linear_step_gradient_matches_finite_differences(batch):
    groups, rows = build_groups(batch), slice(LAYOUT.diagonal_count)  # Those that are solved exactly.
    generator = torch.Generator().manual_seed(0)
    weights = torch.randn(batch["mean"].shape, generator=generator).to(batch["mean"].device) * batch["plane_mask"]

    def compute_loss(step):
        mean, log_gain = batch["mean"] + step * 0.01 * weights, batch["log_gain"] + step
        return (LinearStep.apply(mean, log_gain, groups)[0] * weights)[rows].sum()

    step = torch.zeros((), requires_grad=True)
    compute_loss(step).backward()
    assert float(step.grad) == pytest.approx(float(compute_loss(0.02) - compute_loss(-0.02)) / 0.04, rel=0.01)
