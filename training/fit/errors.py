"""The errors of a training run."""


class TrainingError(Exception):
    """Training failed for a reason that the message explains."""


class InvalidTrainingRequestError(TrainingError):
    """The training spec or the data cannot be used as given."""


class BrokenModelError(TrainingError):
    """The model does not load, or has non-finite weights or scores. It never becomes a version."""
