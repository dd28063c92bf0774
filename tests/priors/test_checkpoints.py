import os
import signal
from importlib import import_module

import numpy as np
import pytest

from ampkit import priors
from ampkit.priors.checkpoints import open_checkpoint
from ampkit.priors.neural import has_torch

FAMILIES = {"rbm": lambda: priors.GRBM(8, epochs=20)} | (
    {"neural": lambda: priors.Neural(widths=(8,), steps=60, batch_size=8)} if has_torch() else {}
)


@pytest.fixture
def examples(rng):
    return rng.random((300, 16)) * (rng.random((300, 16)) < 0.5)


@pytest.mark.parametrize("family", FAMILIES)
def test_fit_resumes_exactly_after_interrupt(family, examples, tmp_path, monkeypatch):
    prior, path, call_count = FAMILIES[family](), tmp_path / "checkpoint", 0
    class_name, method_name = {"rbm": ("_Trainer", "step"), "neural": ("DenoisingTask", "train_step")}[family]
    trainer_class = getattr(import_module(f"ampkit.priors.{family}.training"), class_name)
    expected, step = prior.fit(examples), getattr(trainer_class, method_name)

    def interrupt_once(*arguments):
        nonlocal call_count
        step(*arguments)
        if (call_count := call_count + 1) == 7:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(trainer_class, method_name, interrupt_once)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits SIG_IGN.
    try:
        with pytest.raises(KeyboardInterrupt):
            prior.fit(examples, checkpoint=path)
    finally:
        signal.signal(signal.SIGINT, handler)
    np.testing.assert_equal(prior.fit(examples, checkpoint=path).arrays, expected.arrays)
    assert call_count == 60


@pytest.mark.parametrize("family", FAMILIES)
def test_fit_rejects_checkpoint_of_other_job(family, examples, rng, tmp_path):
    prior, path, changed = FAMILIES[family](), tmp_path / "checkpoint", examples.copy()
    changed[-1, -1] += 1e-9
    prior.fit(examples, checkpoint=path)
    for other_prior, X in ((prior, changed), (prior, rng.permuted(examples, axis=0)), (priors.GRBM(9), examples)):
        with pytest.raises(ValueError, match="other settings or examples"):
            other_prior.fit(X, checkpoint=path)


def test_open_checkpoint_refuses_second_job(examples, tmp_path):
    with open_checkpoint(tmp_path / "checkpoint", tuple), pytest.raises(OSError, match="locked"):
        priors.GRBM(4).fit(examples, checkpoint=tmp_path / "checkpoint")


@pytest.mark.skipif(os.name != "posix", reason="needs file modes")
def test_checkpoint_is_private(tmp_path):
    with open_checkpoint(tmp_path / "checkpoint", tuple) as checkpoint:
        checkpoint.save({}, {"values": np.ones(2)})
    assert (tmp_path / "checkpoint").stat().st_mode & 0o777 == 0o600
