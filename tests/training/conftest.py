from itertools import count

import pytest
import torch

from models.training_spec import plan_training
from storage.database import open_database
from storage.importing.events import import_events
from storage.model_store.store import ModelStore
from training.trainer import Trainer


@pytest.fixture
def create_log(tmp_path):
    """Return a function that creates a database from the lines of a CSV file."""
    file_numbers = count()

    def create_database(*lines):
        file = tmp_path / f"{next(file_numbers)}.csv"
        file.write_text("\n".join(lines))
        database = open_database(f"sqlite:///{file}.db")
        import_events(database, [file], {})
        return database

    return create_database


@pytest.fixture
def run_training(tmp_path):
    """Return a function that trains and publishes. Its `fit_labels` lists the last run's fits."""

    def train_version(database, model="auto", settings=None, force=False, activate=True):
        train_version.fit_labels = []
        trainer = Trainer(database, ModelStore(tmp_path / "m"), torch.device("cpu"), force=force)
        candidate = trainer.train_version(
            plan_training(model, None, settings or {}, {}), lambda _: record_fit
        )
        with database.begin_write(exclusive=True) as connection:
            return candidate.publish_version(connection, activate=activate, force=force)

    def record_fit(label, fraction):
        if fraction == 0:
            train_version.fit_labels.append(label)

    return train_version
