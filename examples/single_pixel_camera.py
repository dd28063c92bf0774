"""A single-pixel camera: 0/1 masks and photon noise. The scene is a real photograph; the camera is simulated."""

import numpy as np
from skimage import data, transform

import ampkit

scene = transform.resize(data.camera()[40:296, 140:396], (64, 64))
masks = np.random.default_rng(0).integers(2, size=(1200, scene.size), dtype=np.uint8)
detector = ampkit.channels.Poisson(gain=2000)  # Photons from a white pixel during one mask.
counts = detector.sample(masks @ scene.ravel())

A = ampkit.operators.Matrix(masks)  # Keeps its decomposition for both recoveries.
results = {
    "sparse in wavelets": ampkit.recover(counts, A, channel=detector, shape=scene.shape, basis="wavelet"),
    "non-local means": ampkit.recover(counts, A, ampkit.denoisers.NonLocalMeans(), channel=detector, shape=scene.shape),
}

figure, (axes,) = ampkit.plots.grid(1, 5, 2.6, 2.8)
ampkit.plots.show_image(axes[0], scene, "scene")
ampkit.plots.show_image(axes[1], masks[0].reshape(scene.shape), f"one of {len(masks)} masks")
for axis, (label, result) in zip(axes[2:], results.items(), strict=False):
    title = f"{label}: {-10 * np.log10(np.mean((result.mean - scene) ** 2)):.1f} dB"
    ampkit.plots.show_image(axis, result.mean, title)
    print(title, result.status)
figure.colorbar(
    ampkit.plots.show_image(axes[4], np.sqrt(result.variance), "its error bar", (0, None), "magma"), shrink=0.7
)
ampkit.plots.save(figure, "single_pixel_camera.png")
