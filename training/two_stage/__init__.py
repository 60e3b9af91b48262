"""Training of the two-stage model."""
