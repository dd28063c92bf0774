"""Training of the two networks of an `ImagePrior`. It needs PyTorch and OpenCV."""
