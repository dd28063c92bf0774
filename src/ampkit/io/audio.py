"""WAV recordings."""

import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ampkit.backend.types import Array
from ampkit.io.atomic import atomic_write
from ampkit.io.errors import ContentError


class Audio(NamedTuple):
    samples: Array  # (samples,) or (samples, channels), with silence at 0.
    sample_rate: int
    full_scale: int  # The magnitude of the most negative sample; 1 for floating point.


def read_wav(path: Path) -> Audio:
    """Read a recording in its own counts. As in SciPy, 24-bit samples fill 32 bits."""
    from scipy.io import wavfile

    with warnings.catch_warnings(record=True) as remarks:  # SciPy only warns of missing samples.
        warnings.simplefilter("always")
        sample_rate, samples = wavfile.read(path)
    if any("EOF" in str(remark.message) for remark in remarks):
        raise ContentError("the file is truncated: it ends before the length that its header declares")
    if samples.dtype == np.uint8:
        samples = samples.astype(np.int16) - 128
        return Audio(samples, sample_rate, 128)
    return Audio(samples, sample_rate, 1 if samples.dtype.kind == "f" else -int(np.iinfo(samples.dtype).min))


def write_wav(path: Path, audio: Audio) -> None:
    """Write floating-point samples, which keep the restored peaks that exceed the full scale."""
    from scipy.io import wavfile

    with atomic_write(path) as temporary:
        wavfile.write(temporary, audio.sample_rate, (audio.samples / audio.full_scale).astype(np.float32))
