"""File-to-file jobs of any size, which run in chunks and resume after an interruption."""

from ampkit.streaming.signals import recover_file

__all__ = ["recover_file"]
