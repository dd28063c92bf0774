"""A sensor's noise: its model, and how that is learned from the measurements."""
