"""Names that several layers share. The command line lists them without importing the library."""

SHIPPED_PRIORS = ("mnist-grbm", "mnist-support", "mnist-factorized", "mnist-best", "photo-best")
# Each extra, and a module that shows whether it is installed.
EXTRAS = {"demo": "mlxtend", "neural": "torch", "sklearn": "sklearn", "cluster": "distributed"}
CHANNEL_SYNTAX = (
    "sign, magnitude, poisson[:GAIN[,BACKGROUND]], outliers[:FRACTION,VARIANCE], quantizer:BITS,LOW,HIGH "
    "or clipping:LOW,HIGH"
)
# The fields of a `Result` that have one value per signal.
DIAGNOSTIC_DTYPES = {"status": "U16", "solver": "U32", "iterations": "i8", "misfit": "f8", "noise_var": "f8"}
