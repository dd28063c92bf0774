"""How measurements are observed, beyond Gaussian noise of one variance."""

from ampkit.channels.additive import Gaussian, Outliers
from ampkit.channels.base import Channel
from ampkit.channels.counts import Poisson
from ampkit.channels.magnitude import Magnitude
from ampkit.channels.quantized import Clipping, Quantizer, Sign

__all__ = ["Channel", "Clipping", "Gaussian", "Magnitude", "Outliers", "Poisson", "Quantizer", "Sign"]
