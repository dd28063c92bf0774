"""A filter-array spectrometer with broad, overlapping responses. The filters and the spectra are all simulated."""

import numpy as np
from scipy.ndimage import gaussian_filter1d

import ampkit

rng = np.random.default_rng(0)
wavelengths = np.linspace(400, 700, 150)
lines = rng.uniform(420, 680, (6, 3))  # Six substances with three emission lines each.


def simulate_spectra(count):
    """One substance each, with drifting line positions and heights, on a sloping background."""
    centers = lines[rng.integers(len(lines), size=count)] + rng.normal(0, 2, (count, 3))
    peaks = rng.uniform(0.3, 1, (count, 3, 1)) * np.exp(-0.5 * ((wavelengths - centers[..., None]) / 6) ** 2)
    return peaks.sum(1) + rng.uniform(0, 0.2, (count, 1)) * wavelengths / 700


filters = np.clip(0.5 + 1.2 * gaussian_filter1d(rng.standard_normal((24, len(wavelengths))), 5), 0, 1)
prior = ampkit.learn_prior(simulate_spectra(3000), time_limit=10, rate=len(filters) / len(wavelengths))
truth = simulate_spectra(3)
readings = truth @ filters.T + 0.02 * rng.standard_normal((3, len(filters)))
result = ampkit.recover(readings, filters, prior)

figure, (axes,) = ampkit.plots.grid(1, 4, 3.3, 2.8)
axes[0].plot(wavelengths, filters[:4].T, linewidth=1)
axes[0].set(title=f"4 of {len(filters)} filters", xlabel="nm")
for axis, expected, mean, variance in zip(axes[1:], truth, result.mean, result.variance, strict=True):
    axis.fill_between(wavelengths, mean - 2 * variance**0.5, mean + 2 * variance**0.5, alpha=0.3, label="± 2 sd")
    axis.plot(wavelengths, mean, label="recovered")
    axis.plot(wavelengths, expected, "k:", label="truth")
    axis.set(xlabel="nm")
axes[1].legend(fontsize=8)
ampkit.plots.save(figure, "spectrometer.png")
print(
    type(prior).__name__,
    result.status,
    f"{10 * np.log10(np.sum((result.mean - truth) ** 2) / np.sum(truth**2)):.1f} dB",
)
