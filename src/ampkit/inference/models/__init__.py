"""The layer above the plan: which model explains the measurements, what they leave undetermined, and draws."""
