"""Restricted Boltzmann machines as priors, and their training."""

from ampkit.priors.rbm.prior import GRBM, SupportRBM

__all__ = ["GRBM", "SupportRBM"]
