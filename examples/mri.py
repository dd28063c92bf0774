"""Variable-density MRI. The slice is real (Matplotlib's sample data); its k-space samples and noise are simulated."""

import numpy as np
from matplotlib import cbook

import ampkit


def simulate_acquisition(seed=0):
    """The slice in [0, 1], a mask of a quarter of k-space, and its samples at 40 dB signal-to-noise."""
    rng = np.random.default_rng(seed)
    with cbook.get_sample_data("s1045.ima.gz") as file:
        image = np.frombuffer(file.read(), ">u2").reshape(256, 256)
    image = image / image.max()
    radius = np.hypot(*np.ix_(*map(np.fft.fftfreq, image.shape)))
    priority = rng.exponential(size=image.shape) * (radius + 0.02) ** 2
    is_sampled = priority < np.quantile(priority, 0.25)
    y = np.fft.fft2(image, norm="ortho")[is_sampled]
    noise = rng.standard_normal(len(y)) + 1j * rng.standard_normal(len(y))
    return image, is_sampled, y + noise * np.sqrt(1e-4 * np.mean(np.abs(y) ** 2) / 2)


if __name__ == "__main__":
    image, is_sampled, y = simulate_acquisition()
    A = ampkit.operators.Fourier(image.shape, is_sampled, complex_signal=True)
    result = ampkit.recover(y, A, basis="wavelet")

    figure, (axes,) = ampkit.plots.grid(1, 5, 2.6, 2.8)
    ampkit.plots.show_image(axes[0], image, "truth")
    ampkit.plots.show_image(axes[1], np.fft.fftshift(is_sampled), "k-space samples")
    for axis, label, estimate in zip(axes[2:], ("zero-filled", "ampkit"), (A.adjoint(y), result.mean), strict=False):
        title = f"{label}: {-10 * np.log10(np.mean(np.abs(estimate - image) ** 2)):.1f} dB"
        ampkit.plots.show_image(axis, estimate, title)
        print(title)
    figure.colorbar(
        ampkit.plots.show_image(axes[4], np.sqrt(result.variance), "error bar", (0, None), "magma"), shrink=0.7
    )
    ampkit.plots.save(figure, "mri.png")
    print(result.solver, result.status)
