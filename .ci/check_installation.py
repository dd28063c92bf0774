"""Check that an installed ampkit, with no extras, recovers a sparse signal and loads a shipped prior."""

import sys
from pathlib import Path

import numpy as np

import ampkit

assert Path(ampkit.__file__).is_relative_to(sys.prefix), f"ampkit was imported from {ampkit.__file__}"

A = ampkit.operators.random_matrix(400, 784)
x = ampkit.priors.GaussBernoulli(density=0.1).sample(784, seed=1)
result = ampkit.recover(A @ x, A)
assert result.converged, result.status
np.testing.assert_allclose(result.mean, x, atol=1e-3)

image = np.zeros((28, 28))
image[5:23, 13:16] = 0.9  # The digit 1.
result = ampkit.recover(A @ image.ravel(), A, "mnist-grbm")
np.testing.assert_allclose(result.mean.ravel(), image.ravel(), atol=0.1)
print("Recovered both signals with", ampkit.__file__)
