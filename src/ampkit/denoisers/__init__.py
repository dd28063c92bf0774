"""Signal steps without a probability model."""

from ampkit.denoisers.base import Denoiser
from ampkit.denoisers.function import Function
from ampkit.denoisers.nonlocal_means import NonLocalMeans
from ampkit.denoisers.shrinkage import BlockSoftThreshold, JamesStein, SoftThreshold, WaveletShrinkage
from ampkit.denoisers.total_variation import TotalVariation

__all__ = [
    "BlockSoftThreshold",
    "Denoiser",
    "Function",
    "JamesStein",
    "NonLocalMeans",
    "SoftThreshold",
    "TotalVariation",
    "WaveletShrinkage",
]
