"""From arguments to results, one way: validate, analyse, plan, iterate, diagnose, calibrate."""
