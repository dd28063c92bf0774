"""Linear measurement operators: `forward`, `adjoint`, and what a solver can exploit."""

from ampkit.operators.base import Operator
from ampkit.operators.beams import ConeBeam, FanBeam
from ampkit.operators.blockwise import Blockwise
from ampkit.operators.convolution import Convolution
from ampkit.operators.coupled import SpatiallyCoupled
from ampkit.operators.dottest import dot_test
from ampkit.operators.ensembles import random_matrix
from ampkit.operators.external import as_operator
from ampkit.operators.fourier_radon import FourierRadon
from ampkit.operators.matrices import Matrix
from ampkit.operators.nonuniform import NonuniformFourier
from ampkit.operators.radon import Radon
from ampkit.operators.sense import Sense
from ampkit.operators.transforms import DCT, Fourier, Hadamard, Mask, ModulatedFourier
from ampkit.operators.wavelet import Wavelet

__all__ = [
    "DCT",
    "Blockwise",
    "ConeBeam",
    "Convolution",
    "FanBeam",
    "Fourier",
    "FourierRadon",
    "Hadamard",
    "Mask",
    "Matrix",
    "ModulatedFourier",
    "NonuniformFourier",
    "Operator",
    "Radon",
    "Sense",
    "SpatiallyCoupled",
    "Wavelet",
    "as_operator",
    "dot_test",
    "random_matrix",
]
