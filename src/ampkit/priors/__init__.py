"""Signal steps with a probability model."""

from ampkit.priors.base import LearnedPrior, Prior
from ampkit.priors.factorized import Factorized
from ampkit.priors.imaging.prior import ImagePrior
from ampkit.priors.mixture import GaussianMixture
from ampkit.priors.neural import Neural
from ampkit.priors.process import GaussianProcess
from ampkit.priors.rbm import GRBM, SupportRBM
from ampkit.priors.scalar import Discrete, GaussBernoulli
from ampkit.priors.sparse import SparseMixture

__all__ = [
    "GRBM",
    "Discrete",
    "Factorized",
    "GaussBernoulli",
    "GaussianMixture",
    "GaussianProcess",
    "ImagePrior",
    "LearnedPrior",
    "Neural",
    "Prior",
    "SparseMixture",
    "SupportRBM",
]
