"""A/B experiments: arm assignment (`design`) and statistical analysis (`results`)."""
