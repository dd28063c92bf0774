"""`learn_prior`: compares the families on held-out examples, within a time budget."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ampkit.backend import checks
from ampkit.backend.progress import show_progress
from ampkit.backend.types import Array, PathName
from ampkit.operators import DCT, Matrix, Operator
from ampkit.priors import GRBM, Factorized, GaussianMixture, LearnedPrior, Neural
from ampkit.priors.checkpoints import Checkpoint, open_checkpoint
from ampkit.priors.examples import Examples, as_examples, as_training_examples, split_recording
from ampkit.priors.neural import has_torch
from ampkit.recovery import recover

MIN_EXAMPLE_COUNT = 20
# The validation set is a sixth of the examples, up to these limits: precision of the comparison against its time.
_MAX_VALIDATION_COUNT, _MAX_VALIDATION_ENTRIES = 300, 120_000
_SHORT_SIZE = 256  # Shorter signals are compared at a higher rate, and with several matrices.
_MAX_DENSE_SIZE, _MAX_RBM_SIZE = 4096, 8192  # Of a dense random matrix, and of an RBM that trains in time.
_MAX_SEARCH_ENTRIES = 5_000_000  # Up to this size of the examples, several cluster sizes are compared.
_CLUSTER_SIZES = 15, 100, 400
_QUICK_FRACTION, _PILOT_FRACTION = 0.3, 0.07  # Of the time limit: for all quick families, and for each slow one.
_MAX_PILOT_RATIO = 1.5  # A pilot within this factor of the least error gets the remaining time.
_CHECK_RATE = 0.5  # Where a prior's finest variances matter, which the default rate does not test.
_MIN_GAIN = 0.97  # A smaller gain over one Gaussian is within the sampling error of the validation set.
_BASELINE, _SHIFTED = "gaussian", "shifted mixture"

type Candidate = GaussianMixture | Factorized | GRBM | Neural


def _split_examples(examples: Examples, overlap_count: int, rng: np.random.Generator) -> tuple[Examples, Array]:
    """Return the training examples and the validation rows. Each example overlaps the next `overlap_count`."""
    count = max(2, min(examples.count // 6, _MAX_VALIDATION_COUNT, _MAX_VALIDATION_ENTRIES // examples.size))
    if overlap_count:  # Hold out the end of the recording, which shares no sample with a training window.
        start = examples.count - max(count, min(examples.count // 6, count * overlap_count))
        validation = np.linspace(start, examples.count - 1, count).astype(int)
        training = np.arange(start - overlap_count)
    else:
        validation = np.sort(rng.choice(examples.count, count, replace=False))
        training = np.setdiff1d(np.arange(examples.count), validation)
    return examples.select(training), examples.read_rows(validation)


class _Comparison:
    """Fits candidates and measures their errors. A resumed comparison repeats only the candidate in progress."""

    def __init__(
        self, split: tuple[Examples, Array], rate: float, noise_var: float, seed: int, checkpoint: Checkpoint
    ) -> None:
        (self.training, self.signals), self.rate, self.noise_var, self.seed = split, rate, noise_var, seed
        self.checkpoint = checkpoint
        counters = snapshot.counters if (snapshot := checkpoint.load()) else {"reports": {}, "seconds": {}}
        self.reports: dict[str, dict[str, Any]] = counters["reports"]
        self.seconds: dict[str, float] = counters["seconds"]  # Per candidate, with its evaluation.
        self.candidates: dict[str, Candidate] = {}
        self._fit_functions: dict[str, Callable[[], LearnedPrior]] = {}
        self._priors: dict[str, LearnedPrior] = {}

    def get_prior(self, name: str) -> LearnedPrior:
        if name not in self._priors:
            self._priors[name] = self._fit_functions[name]()
        return self._priors[name]

    def get_ranking(self) -> list[str]:
        return sorted(self.candidates, key=lambda name: self.reports[name]["mse"])

    def get_elapsed_seconds(self) -> float:
        return sum(self.seconds[name] for name in self.candidates)

    def get_evaluation_seconds(self) -> float:
        return max(self.seconds[name] - float(self.reports[name]["seconds"]) for name in self.candidates)

    def measure_error(self, name: str, rate: float) -> float:
        """Return the validation MSE over the examples' variance, with the same measurements for every candidate."""
        rng, errors = np.random.default_rng([self.seed, 1]), []
        size, shape, scale = self.training.size, self.training.shape, self.training.scale
        for _ in range(3 if size <= _SHORT_SIZE else 1):
            A: Operator = (
                Matrix(rng.standard_normal((max(1, round(rate * size)), size)) / size**0.5)
                if size <= _MAX_DENSE_SIZE
                else DCT.random(shape, min(rate, 1), self.seed)
            )
            y = A.apply(self.signals) + self.noise_var**0.5 * rng.standard_normal((len(self.signals), A.shape[0]))
            mean = recover(y, A, self.get_prior(name), noise_var=self.noise_var, shape=shape, progress=False).mean
            errors.append(np.mean(((mean.reshape(self.signals.shape) - self.signals) / scale) ** 2))
        return float(np.nan_to_num(np.mean(errors), nan=np.inf))

    def add_candidate(
        self, name: str, candidate: Candidate, time_limit: float | None = None, examples: Examples | None = None
    ) -> None:
        self._fit_functions[name] = partial(candidate.fit, examples or self.training)
        if isinstance(candidate, GRBM | Neural):
            options = {"checkpoint": self.checkpoint.get_section(name), "progress": False, "time_limit": time_limit}
            self._fit_functions[name] = partial(self._fit_functions[name], **options)
        if name not in self.reports:
            start_time = time.monotonic() - self.seconds.get(name, 0)
            try:
                self.get_prior(name)
                seconds, defaults = round(time.monotonic() - start_time, 1), type(candidate)().settings
                self.reports[name] = {
                    "family": type(candidate).__name__,
                    "settings": {key: value for key, value in candidate.settings.items() if value != defaults[key]},
                    "example_count": (examples or self.training).count,
                    "mse": self.measure_error(name, self.rate),
                    "seconds": seconds,
                }
            finally:
                self.seconds[name] = time.monotonic() - start_time
                self.checkpoint.save({"reports": self.reports, "seconds": self.seconds}, {})
        self.candidates[name] = candidate


def _compare_quick_families(comparison: _Comparison, time_limit: float, advance: Callable[[float], None]) -> None:
    count, seed = comparison.training.count, comparison.seed
    candidates: dict[str, Candidate] = {"mixture": GaussianMixture(seed=seed), "factorized": Factorized()}
    shifted = None
    if count * comparison.training.size <= _MAX_SEARCH_ENTRIES:
        if shifted := comparison.training.create_shifted_windows():
            candidates = {_SHIFTED: candidates["mixture"]} | candidates
        for k in sorted({min(count // size, 600) for size in _CLUSTER_SIZES} - {0, 1}):
            candidates[f"mixture {k}"] = GaussianMixture(k, partitions=int(np.clip(400 // k, 1, 10)), seed=seed)
    comparison.add_candidate(_BASELINE, GaussianMixture(1, seed=seed))
    for name, candidate in candidates.items():
        if comparison.get_elapsed_seconds() < _QUICK_FRACTION * time_limit:
            comparison.add_candidate(name, candidate, examples=shifted if name == _SHIFTED else None)
        advance(_QUICK_FRACTION / len(candidates))


def _compare_slow_families(comparison: _Comparison, time_limit: float, advance: Callable[[float], None]) -> None:
    """Run a pilot of each. The better one is trained again in the remaining time, if that could make it the best."""
    count, size, seed = comparison.training.count, comparison.training.size, comparison.seed
    candidates: dict[str, Candidate] = {}
    if has_torch():
        step_count = int(np.clip(count * max(1, size // 1000) // 3, 300, 20_000))
        candidates["neural"] = Neural(steps=step_count, seed=seed)
    if size <= _MAX_RBM_SIZE:
        candidates["grbm"] = GRBM(hidden=int(np.clip(min(2 * size, count // 4), 16, 784)), seed=seed)
    pilot_seconds = _PILOT_FRACTION * time_limit
    for name, candidate in candidates.items():
        if time_limit - comparison.get_elapsed_seconds() > 2 * pilot_seconds + comparison.get_evaluation_seconds():
            comparison.add_candidate(name, candidate, pilot_seconds)
        advance(_PILOT_FRACTION)
    ranking = comparison.get_ranking()
    if best_pilot := next((name for name in ranking if name in candidates), None):
        report, min_error = comparison.reports[best_pilot], comparison.reports[ranking[0]]["mse"]
        overhead = 2 * comparison.get_evaluation_seconds() + report["seconds"] - pilot_seconds
        remaining = 0.95 * (time_limit - comparison.get_elapsed_seconds()) - overhead
        was_time_limited = report["seconds"] > 0.9 * pilot_seconds
        if was_time_limited and report["mse"] < _MAX_PILOT_RATIO * min_error and remaining > 2 * pilot_seconds:
            comparison.add_candidate("final", candidates[best_pilot], remaining)


def _select_candidate(comparison: _Comparison, check_rate: float | None) -> str:
    """Return the best candidate that beats one Gaussian, and that is no worse than it at `check_rate`."""
    max_error = _MIN_GAIN * comparison.reports[_BASELINE]["mse"]
    names = [name for name in comparison.get_ranking() if comparison.reports[name]["mse"] < max_error]
    if check_rate is None or not names:
        return next(iter(names), _BASELINE)
    max_error = comparison.measure_error(_BASELINE, check_rate)
    return next((name for name in names if comparison.measure_error(name, check_rate) <= max_error), _BASELINE)


def learn_prior(
    X: Any,
    *,
    window: int | None = None,
    time_limit: float = 540.0,
    rate: float | None = None,
    noise_var: float = 0.0,
    checkpoint: PathName | None = None,
    progress: bool | None = None,
    seed: int = 0,
) -> LearnedPrior:
    """Learn the prior that best recovers held-out examples. Its `comparison` lists every candidate.

    The result is one Gaussian unless another candidate does better than that.

    Args:
        X: `(examples, *signal_shape)`, at least 20 of them. It may be a memory map or an HDF5 dataset.
            With `window`, one `(samples,)` or `(samples, channels)` recording.
        window: The length of a signal, in samples. The examples are then overlapping windows of `X`.
        time_limit: Seconds to aim for at most. Small sets finish much sooner. One Gaussian is always fitted.
        rate: Measurements per entry at which to compare. The default is 0.1, or 0.25 for signals under 256 entries;
            the result must then also match one Gaussian at 0.5.
        noise_var: The noise variance at which to compare.
        checkpoint: A file that is written during the work and on Ctrl-C. The same call resumes from it.
        progress: Whether to show a progress bar. By default, only on a terminal.
        seed: Seeds the split, the measurements and the training.

    Raises:
        ValueError: If `X` is not finite or has too few examples, or `checkpoint` belongs to another job.
        OSError: If `checkpoint` is not writable, or another job is using it.
    """
    start_time, time_limit = time.monotonic(), checks.check_number("time_limit", time_limit, 0, ends="(]")
    noise_var, seed = checks.check_number("noise_var", noise_var, 0), checks.check_integer("seed", seed, 0)
    X, stride = (X, 1) if window is None else split_recording(X, window)
    examples, check_rate = as_examples(X, MIN_EXAMPLE_COUNT), _CHECK_RATE if rate is None else None
    default_rate = 0.1 if examples.size >= _SHORT_SIZE else 0.25
    rate = checks.check_number("rate", default_rate if rate is None else rate, 0, 10, "(]")
    identity = "learn_prior", window, time_limit, rate, noise_var, seed
    with (
        open_checkpoint(checkpoint, lambda: (identity, examples.fingerprint)) as opened,
        show_progress("Comparing priors", 1, progress) as advance,
    ):
        examples = as_training_examples(examples)
        split = _split_examples(examples, ((window or 1) - 1) // stride, np.random.default_rng(seed))
        comparison, budget = (
            _Comparison(split, rate, noise_var, seed, opened),
            time_limit + start_time - time.monotonic(),
        )
        _compare_quick_families(comparison, budget, advance)
        _compare_slow_families(comparison, budget, advance)
        chosen = _select_candidate(comparison, check_rate)
        candidate, remaining = comparison.candidates[chosen], budget - comparison.get_elapsed_seconds()
        is_quick = isinstance(candidate, GaussianMixture | Factorized)
        can_refit = chosen == _BASELINE or (is_quick and remaining > 2 * comparison.reports[chosen]["seconds"])
        if chosen == _SHIFTED:
            examples = examples.create_shifted_windows() or examples
        prior = candidate.fit(examples) if can_refit else comparison.get_prior(chosen)
        advance(1)
    reports = [comparison.reports[name] | {"chosen": name == chosen} for name in comparison.candidates]
    for report in reports:
        report["mse"] *= comparison.training.scale * comparison.training.scale
    return prior.with_notes(comparison=reports, comparison_rate=rate)
