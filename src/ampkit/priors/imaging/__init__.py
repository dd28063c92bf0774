"""The image prior: a recurrent network that is trained inside its own solver, on random operators."""
