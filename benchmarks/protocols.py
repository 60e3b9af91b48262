"""Data loading and evaluation conventions that the offline benchmarks share."""

from pathlib import Path

from domain.dataset import Dataset
from engine.pipeline import SeenPolicy
from models.registry import Task
from storage.importing.events import import_events
from training.evaluate import open_temporary_database
from training.loading import load_dataset

# The published protocols differ from the default list: full ranking excludes a user's training
# items, and next-item ranking includes the session's items.
PUBLISHED_SEEN_POLICIES: dict[Task, SeenPolicy] = {"recommend": "exclude", "session": "include"}


def load_event_file(file: Path) -> Dataset:
    """Return the data set that `nextpick import` of `file` would give to training."""
    with open_temporary_database(
        file, lambda database, path: import_events(database, [path], {})
    ) as database:
        return load_dataset(database)
