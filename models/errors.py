class TrainingSpecError(ValueError):
    """A training spec names an unknown model or setting, or a setting is out of range."""
