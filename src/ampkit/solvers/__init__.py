"""Measurement steps, one per file, and the linear algebra that they share."""
