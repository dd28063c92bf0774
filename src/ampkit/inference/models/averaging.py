"""The posterior under several models: a weighted average of their outcomes."""

from collections.abc import Sequence

import numpy as np

from ampkit.backend.arrays import TINY_DOUBLE, compute_row_mean, select_rows, square_magnitude
from ampkit.backend.types import Array
from ampkit.inference.models.candidates import Model
from ampkit.inference.outcome import Outcome, merge_outcomes

_MIXTURE_KEYS = ("weights", "means", "variances")  # They are reported for the first model alone.
_SPECTRUM_KEYS = ("spectrum_exponent", "spectrum_knee", "spectrum_std")


def label_outcome(outcome: Outcome, model: Model, template: Outcome) -> Outcome:
    """Return `outcome` with the units and the `learned` keys of `template`, the first model's, and with its name.

    A key that `model` lacks is NaN. Every chunk of a batch then has the same keys and shapes.
    """
    count = len(outcome.mean)
    learned = dict(outcome.learned) if outcome is template else {}
    for name, values in template.learned.items():
        is_shared = name in outcome.learned and name not in _MIXTURE_KEYS
        default = np.full_like(values, 1 if name == "density" else np.nan)
        learned.setdefault(name, outcome.learned[name] if is_shared else default)
    if "noise_var" in learned:
        learned["noise_var"] = outcome.noise_std**2
    learned |= {name: outcome.learned.get(name, np.full(count, np.nan)) for name in _SPECTRUM_KEYS}
    learned |= {
        "model": np.full(count, model.value, "U16"),
        "sparse_probability": np.full(count, 1.0 * (outcome is template)),
    }
    if outcome is not template:
        outcome = rescale_outcome(outcome, template, outcome.unit / template.unit)
    return outcome._replace(learned=learned, last_step=())


def rescale_outcome(outcome: Outcome, template: Outcome, ratio: Array) -> Outcome:
    """Return `outcome` in the units of `template`, to which the column `ratio` converts its mean."""
    mean = outcome.mean * ratio
    variance = outcome.variance * ratio**2
    return outcome._replace(mean=mean, variance=variance, unit=template.unit, power=template.power)


def average_outcomes(outcomes: Sequence[Outcome], weights: Array, *, are_exclusive: bool = True) -> Outcome:
    """Average labelled outcomes by (models, batch) `weights`. The diagnostics are those of the heaviest model.

    If at most one model is right, their disagreement adds to the variance. Otherwise each is an estimator whose
    variance is its own error, and averaging removes the part of that error on which they disagree.
    """
    names = np.stack([outcome.learned["model"] for outcome in outcomes])
    model_weights = (weights * (names[:, None] == names)).sum(1)
    leaders = (model_weights + 1e-6 * weights).argmax(0)
    groups = [(np.flatnonzero(leaders == index), outcomes[index]) for index in np.unique(leaders)]
    result = merge_outcomes([(rows, select_rows(outcome, rows)) for rows, outcome in groups])

    def average(values: list[Array]) -> Array:
        columns = weights[..., None]
        return np.asarray(np.where(columns > 0, columns * np.stack(values), 0).sum(0))

    mean = average([part.mean for part in outcomes])
    variance = average([part.variance for part in outcomes])
    disagreement = average([square_magnitude(part.mean - mean) for part in outcomes])
    if are_exclusive:
        variance += disagreement
    else:
        share = compute_row_mean(disagreement) / (compute_row_mean(variance) + TINY_DOUBLE)
        variance *= np.maximum(1 - share, share)
    probability = average([part.learned["sparse_probability"][:, None] for part in outcomes])[:, 0]
    return result._replace(mean=mean, variance=variance, learned=result.learned | {"sparse_probability": probability})
