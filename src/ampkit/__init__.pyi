from . import channels, denoisers, imaging, io, operators, plots, priors, sklearn, theory, units
from .priors.learning import learn_prior
from .priors.loading import load_prior
from .recordings import repair_recording
from .recovery import recover
from .result import Result, Status
from .streaming import recover_file
from .theory.planning import plan

__version__: str
__all__ = [
    "Result",
    "Status",
    "channels",
    "denoisers",
    "imaging",
    "io",
    "learn_prior",
    "load_prior",
    "operators",
    "plan",
    "plots",
    "priors",
    "recover",
    "recover_file",
    "repair_recording",
    "sklearn",
    "theory",
    "units",
]
