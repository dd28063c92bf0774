"""Denoising networks as priors, and their training. PyTorch is imported only when a network is built."""

from ampkit.priors.neural.prior import Neural, has_torch

__all__ = ["Neural", "has_torch"]
