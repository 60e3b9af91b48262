"""The exceptions of the storage layer."""


class StorageError(Exception):
    """Stored data is unreachable or unreadable. The message names the fix."""


class DatabaseDownError(StorageError):
    """The database did not respond, or could not accept a write."""


class ModelStoreDownError(StorageError):
    """The model store did not respond, or denied the request. Its models may be intact."""


class UnusableModelError(StorageError):
    """A model directory is missing, corrupt, or in a newer format."""


class MissingModelError(UnusableModelError):
    """The model store has no manifest for a model that the database references."""


class JobOwnershipLostError(StorageError):
    """The job was cancelled, or reassigned to another trainer, while this trainer ran it."""


class BadFileError(Exception):
    """A file cannot be imported. The message names the location and the cause."""


class TableMismatchError(BadFileError):
    """A file or a sheet does not contain the requested kind of data."""
