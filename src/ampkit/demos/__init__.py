"""The experiments of `ampkit demo`. Their data come with the `demo` extra, so they download nothing."""

from ampkit.demos.digits import run_digits_demo, unseen_digits, write_digit_folders
from ampkit.demos.images import run_ct_demo, run_mri_demo, run_photo_demo
from ampkit.demos.volume import run_volume_demo

__all__ = [
    "run_ct_demo",
    "run_digits_demo",
    "run_mri_demo",
    "run_photo_demo",
    "run_volume_demo",
    "unseen_digits",
    "write_digit_folders",
]
