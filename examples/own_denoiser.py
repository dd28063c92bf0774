"""Any function of (noisy, sigma) can be the prior. This one is scikit-image's. The measurements are simulated."""

import numpy as np
from skimage import data
from skimage.restoration import denoise_nl_means

import ampkit


def denoise(noisy, sigma):
    return denoise_nl_means(noisy, patch_size=5, patch_distance=5, h=0.8 * sigma, sigma=sigma)


image = data.camera()[64:320, 128:384] / 255
A = ampkit.operators.ModulatedFourier.random(image.shape, rate=0.17, seed=0)
result = ampkit.recover(A.forward(image), A, denoise, max_iterations=15)
print(result.status, f"{-10 * np.log10(np.mean((result.mean - image) ** 2)):.1f} dB")
