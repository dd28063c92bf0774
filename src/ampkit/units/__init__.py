"""Scalar distributions: their log-partition and moments under Gaussian evidence."""

from ampkit.units.layer import KINDS, Layer, Moments, match_moments
from ampkit.units.mixture import Mixture, mixture_posterior

__all__ = ["KINDS", "Layer", "Mixture", "Moments", "match_moments", "mixture_posterior"]
