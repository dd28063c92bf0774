"""A recovery that is prepared once, and run over the chunks of any number of batches."""

import threading
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np

from ampkit.backend import checks
from ampkit.backend.arrays import get_float_dtype, is_single_precision
from ampkit.backend.devices import HOST, select_device
from ampkit.backend.progress import show_progress
from ampkit.backend.threads import get_thread_count, limit_blas_threads, lock_calls, parallel_map, split_range
from ampkit.backend.types import Array, NamedArrays
from ampkit.inference.analysis import Analysis
from ampkit.inference.convergence import Controls
from ampkit.inference.execution import PlanExecutor
from ampkit.inference.models.candidates import Model
from ampkit.inference.models.channel_selection import ChannelModelSelector
from ampkit.inference.models.identifiability import enforce_saturation, flag_unmeasured_offset, solve_noiseless_signals
from ampkit.inference.models.inclusion import run_with_inclusion
from ampkit.inference.models.selection import ModelSelector, can_select_model
from ampkit.inference.models.system import LinearSystem
from ampkit.inference.outcome import HISTORY_KEYS, Outcome, pad_history
from ampkit.inference.planning import SOLVER_CHOICES, select_plan, select_requested_plan
from ampkit.inference.validation import as_signal_step, build_problem
from ampkit.result import Iterate, Result, Status
from ampkit.steps import CHUNK_ENTRIES, is_thread_safe

_MIN_PARALLEL_ENTRIES = 1 << 16  # A smaller batch is not worth splitting evenly among the threads.
_DEVICE_CHUNK_ENTRIES = 1 << 24  # Enough to hide a GPU's launch latency, in about 4 GB of its memory.
_LEARNED_PREFIX = "learned."


class Recovery:
    """Everything that does not depend on the values in `y`. The arguments are those of `recover`."""

    def __init__(
        self,
        y: Any,
        A: Any,
        prior: Any = None,
        *,
        solver: str = "auto",
        max_iterations: int | None = None,
        tolerance: float | None = None,
        damping: float | None = None,
        callback: Callable[[Iterate], object] | None = None,
        device: Any = None,
        **model: Any,
    ) -> None:
        checks.check_choice("solver", solver, SOLVER_CHOICES)
        if callback is not None and not callable(callback):
            raise TypeError(f"callback must be a function, got {type(callback).__name__}")
        self.problem = problem = build_problem(y, A, prior, **model)
        self.controls = Controls(
            None if max_iterations is None else checks.check_integer("max_iterations", max_iterations),
            None if tolerance is None else checks.check_number("tolerance", tolerance, 0),
            None if damping is None else checks.check_number("damping", damping, 0, 1, "[)"),
            callback,
            select_device(device),
        )
        self._thread_unsafe = [] if is_thread_safe(problem.step) else [problem.step]
        with lock_calls(self._thread_unsafe), np.errstate(all="ignore"):
            self.system, self._is_automatic = LinearSystem(problem), solver == "auto"
            self.selector: ModelSelector | ChannelModelSelector | None = None
            if prior is None and self._is_automatic and can_select_model(self.system):
                is_gaussian = problem.channel is None
                self.selector = (
                    ModelSelector(self.system, y.dtype) if is_gaussian else ChannelModelSelector(self.system)
                )
                self.executor = self.selector.first.executor
            else:
                facts = Analysis(problem), problem.traits
                plan = select_plan(*facts) if self._is_automatic else select_requested_plan(solver, *facts)
                self.executor = PlanExecutor(problem, plan)
        self.dtype = get_float_dtype(is_single_precision(y.dtype), problem.spec.is_complex)

    def run(self, y: Array, first_index: int = 0, start: Any = None, progress: bool | None = False) -> NamedArrays:
        """Return the result's arrays by name, with the signals first. `first_index` is y's offset in a larger job."""
        problem, y = self.problem, np.atleast_2d(y)
        spec, count = problem.spec, len(y)
        if problem.channel is not None:
            problem.channel.check(problem.to_channel_input(y))
        starts = None if start is None else self.check_start(start, count)
        is_on_host = self.executor.select_device(self.controls) == HOST
        is_parallel = is_on_host and not self._thread_unsafe and self.controls.callback is None
        thread_count = get_thread_count() if is_parallel else 1
        chunk_entries = CHUNK_ENTRIES if is_on_host else _DEVICE_CHUNK_ENTRIES
        chunk_count = -(-count * max(problem.operator.shape) // chunk_entries)
        if count * spec.size >= _MIN_PARALLEL_ENTRIES:
            chunk_count = -(-chunk_count // thread_count) * thread_count
        chunks = split_range(count, chunk_count)
        mean, variance = (np.empty((count, spec.size), dtype) for dtype in (self.dtype, np.finfo(self.dtype).dtype))

        def run_chunk(rows: slice) -> NamedArrays:
            indices = np.arange(rows.start, rows.stop) + first_index
            with np.errstate(all="ignore"):  # A run that overflows is reported by its status.
                outcome, probability = self._infer(y[rows], indices, None if starts is None else starts[rows])
                np.multiply(outcome.mean, outcome.unit, out=mean[rows])
                np.multiply(outcome.variance * outcome.unit, outcome.unit, out=variance[rows])
                arrays = self._get_summary_arrays(outcome)
            if probability is not None:
                arrays["inclusion_probability"] = probability.astype(variance.dtype).reshape(-1, *spec.shape)
            advance(len(indices))
            return arrays

        progress = False if progress is None and len(chunks) <= thread_count else progress
        with show_progress("Recovering", count, progress) as advance:
            if is_parallel:
                parts = parallel_map(run_chunk, chunks)
            else:  # A single-precision step has threads of its own, which an idle BLAS pool would slow down.
                blas_limit = limit_blas_threads() if problem.traits.single_precision else nullcontext()
                with lock_calls(self._thread_unsafe), blas_limit:
                    parts = list(map(run_chunk, chunks))
        step_count = max(part["history"].shape[1] for part in parts)
        for part in parts:
            part["history"] = pad_history(part["history"], step_count)
        arrays = {"mean": mean.reshape(count, *spec.shape), "variance": variance.reshape(count, *spec.shape)}
        return arrays | {name: np.concatenate([part.pop(name) for part in parts]) for name in list(parts[0])}

    def _infer(self, y: Array, indices: Array, start: Array | None) -> tuple[Outcome, Array | None]:
        """Return a chunk's final outcome, and its inclusion probabilities if the prior has a spike."""
        if self.selector is None:
            outcome, probability = run_with_inclusion(self.executor, y, indices, start, self.controls)
        else:
            outcome, probability = self.selector.run(y, indices, start, self.controls)
        if self._is_automatic:
            outcome = solve_noiseless_signals(self.system, outcome, y)
        outcome = enforce_saturation(self.system, outcome, y)
        return flag_unmeasured_offset(self.system, outcome), probability

    def _get_summary_arrays(self, outcome: Outcome) -> NamedArrays:
        noise_var = self.problem.noise_var
        return {
            "status": np.array([status.value for status in Status])[outcome.status],
            "iterations": outcome.iterations,
            "misfit": outcome.misfit,
            "noise_var": outcome.noise_std**2 if noise_var is None else np.full(len(outcome.mean), noise_var),
            **{_LEARNED_PREFIX + name: values for name, values in outcome.learned.items()},
            "solver": outcome.solver,
            "history": outcome.history,
        }

    def check_start(self, start: Any, count: int) -> Array:
        """Return the user's `start` as (count, N) rows. Raise `ValueError` if its shape or field is wrong."""
        spec, array = self.problem.spec, checks.check_array("start", start)
        shapes = [spec.shape, (spec.size,)]
        if array.shape not in shapes + [(count, *shape) for shape in shapes]:
            raise ValueError(f"start must have shape {spec.shape} or {(count, *spec.shape)}, got {array.shape}")
        if np.iscomplexobj(array) and not spec.is_complex:
            raise ValueError("start is complex, but the signal is real")
        return np.broadcast_to(array.reshape(-1, spec.size), (count, spec.size))


class Job:
    """A `Recovery` that is pickled as its arguments, and prepared once in each process that it reaches."""

    _preparation_lock = threading.Lock()

    def __init__(self, sample: Array, A: Any, prior: Any, options: dict[str, Any]) -> None:
        # A saved prior is read here: the workers may not see the same files.
        self.arguments = sample, A, None if prior is None else as_signal_step(prior), options
        self._recovery: Recovery | None = None

    def __getstate__(self) -> dict[str, object]:
        return {"arguments": self.arguments, "_recovery": None}

    @property
    def recovery(self) -> Recovery:
        with self._preparation_lock:
            if self._recovery is None:
                sample, A, prior, options = self.arguments
                self._recovery = Recovery(sample, A, prior, **options)
        return self._recovery

    def __call__(self, chunk: tuple[Array, int], start: Any = None) -> NamedArrays:
        """`Recovery.run` on a pair of measurements and their first index, without the history."""
        arrays = self.recovery.run(checks.check_array("y", chunk[0]), chunk[1], start)
        del arrays["history"]  # Its length differs between chunks, and it can be larger than the signals.
        return arrays


def build_result(arrays: NamedArrays, single: bool, sampler: Callable[[int, int], Array] | None = None) -> Result:
    """Arrange what `Recovery.run` returned. With `single`, drop the batch axis."""
    fields: dict[str, Any] = dict(arrays)
    if "learned.model" in fields and Model.SPARSE not in fields["learned.model"]:
        fields.pop("inclusion_probability", None)
    history = dict(zip(HISTORY_KEYS, fields.pop("history").T, strict=True)) if "history" in fields else {}
    if single:
        history = {name: values[: fields["iterations"][0], 0] for name, values in history.items()}
        fields = {name: values[0].item() if values.ndim == 1 else values[0] for name, values in fields.items()}
        fields["status"] = Status(fields["status"])
    names = [name for name in fields if name.startswith(_LEARNED_PREFIX)]
    learned = {name.removeprefix(_LEARNED_PREFIX): fields.pop(name) for name in names}
    return Result(**fields, learned=learned, history=history, _sampler=sampler)
