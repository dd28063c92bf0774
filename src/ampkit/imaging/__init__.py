"""Whole reconstructions for cameras, microscopes, MRI and CT, with no parameter to tune.

Each function returns a `Result` in the units of its input, and takes `prior`, `noise_var` and the other options of
`recover`. The default prior is "photo-best". A stack is recovered slice by slice, and every field of its result has
the slices first. With `ndim=3`, the last three axes are one volume instead.
"""

from ampkit.imaging.camera import denoise, inpaint
from ampkit.imaging.coils import estimate_coil_maps
from ampkit.imaging.ct import preview_ct, reconstruct_ct
from ampkit.imaging.deconvolution import deconvolve, preview_deconvolution
from ampkit.imaging.mri import preview_mri, reconstruct_mri
from ampkit.imaging.optics import compute_psf
from ampkit.imaging.rotation import estimate_rotation_axis, estimate_rotation_center
from ampkit.imaging.sinograms import compute_line_integrals

__all__ = [
    "compute_line_integrals",
    "compute_psf",
    "deconvolve",
    "denoise",
    "estimate_coil_maps",
    "estimate_rotation_axis",
    "estimate_rotation_center",
    "inpaint",
    "preview_ct",
    "preview_deconvolution",
    "preview_mri",
    "reconstruct_ct",
    "reconstruct_mri",
]
