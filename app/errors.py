"""Errors that the CLI maps to exit statuses, and the HTTP layer to status codes."""


class NotFoundError(Exception):
    """The requested resource does not exist."""


class ConflictError(Exception):
    """The request is valid, but conflicts with the current state."""


class OverloadedError(Exception):
    """The queue of pending work is full."""


class InvalidOptionError(Exception):
    """An option refers to something that is not stored. `args` is its name and the cause."""
