import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("cv2")

from ampkit.priors.imaging import training  # noqa: E402
from ampkit.priors.imaging.training_images import ImageSource  # noqa: E402
from ampkit.priors.imaging.training_operators import build_groups  # noqa: E402
from ampkit.priors.imaging.training_problems import BatchLayout  # noqa: E402

LAYOUT = BatchLayout(64, 20, 4, 1, 2)


@pytest.fixture(scope="module")
def batch(photo):
    source = ImageSource([photo], [photo])
    trainer = training.Trainer(training.initialize_weights(0), source, LAYOUT, torch.device("cpu"), torch.float32, 0)
    return trainer.draw_validation_batches(source, 1)[0]


@pytest.mark.parametrize("index", range(3))
def test_operator_group_has_adjoint_unit_gain_and_stated_noise(batch, index):
    group = build_groups(batch, LAYOUT)[index]
    probe, signal, y = batch["probe"][group.rows], batch["signal"][group.rows], batch[f"y{index}"]
    measured, backprojected = group.apply(probe), group.apply_adjoint(y)
    difference = (measured * y.conj()).real.sum() - (probe * backprojected).sum()
    assert abs(difference) < 1e-5 * backprojected.norm() * probe.norm()
    gain = group.sum_per_problem(measured.abs() ** 2) / probe.square().sum((1, 2, 3), keepdim=True)
    assert 0.8 < gain.median() < 1.25
    noise_var = group.sum_per_problem((y - group.apply(signal)).abs() ** 2) / batch["measurement_count"][group.rows]
    torch.testing.assert_close(noise_var.sqrt(), batch["true_noise_std"][group.rows], rtol=0.2, atol=0)


def test_linear_step_gradient_matches_finite_differences(batch):
    groups, rows = build_groups(batch, LAYOUT), slice(LAYOUT.diagonal_count)  # Those that are solved exactly.
    generator = torch.Generator().manual_seed(0)
    weights = torch.randn(batch["mean"].shape, generator=generator) * batch["plane_mask"]

    def compute_loss(step):
        mean, log_gain = batch["mean"] + step * 0.01 * weights, batch["log_gain"] + step
        return (training._LinearStep.apply(mean, log_gain, groups)[0] * weights)[rows].sum()

    step = torch.zeros((), requires_grad=True)
    compute_loss(step).backward()
    assert float(step.grad) == pytest.approx(float(compute_loss(0.02) - compute_loss(-0.02)) / 0.04, rel=0.01)
