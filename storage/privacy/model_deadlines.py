"""The deletion deadlines of the model directories that may hold data of an erased user."""

import time
from collections.abc import Mapping

from sqlalchemy import func, select

from domain.timestamps import MICROSECONDS_PER_SECOND, SECONDS_PER_DAY
from storage.database import Database
from storage.database.schema import erasures, state

LIFETIME_DAYS = 30


def update_deadlines(
    database: Database, training_times: Mapping[str, float], now: float
) -> dict[str, float]:
    """Return the deadline of each affected directory in `training_times`. It is set only once."""
    with database.begin_write() as connection:
        stored_deadlines: dict[str, float] = connection.execute(
            select(state.c.model_deadlines)
        ).scalar_one()
        last_erased_at = connection.scalar(select(func.max(erasures.c.erased_at)))
        deadlines = {
            directory: stored_deadlines.get(directory, now + LIFETIME_DAYS * SECONDS_PER_DAY)
            for directory, trained_at in training_times.items()
            if directory in stored_deadlines
            or (
                last_erased_at
                and _may_precede_erasure(trained_at, last_erased_at / MICROSECONDS_PER_SECOND)
            )
        }
        if deadlines != stored_deadlines:
            connection.execute(state.update().values(model_deadlines=deadlines))
        return deadlines


def _may_precede_erasure(trained_at: float, erased_at: float) -> bool:
    """Return whether a model from `trained_at` may have read the log before `erased_at`.

    Training reads the log up to a day before it ends, and a time in the future is unreliable.
    """
    return not erased_at < trained_at - SECONDS_PER_DAY < time.time()
