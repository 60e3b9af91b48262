"""The time by which data expires: the wall clock, guarded against jumps ahead.

A long downtime and a clock that has jumped look the same. So after a large gap this clock does not
jump: it runs at twice the speed of the monotonic clock, until it has caught up.
"""

import time

from sqlalchemy import select

from domain.timestamps import SECONDS_PER_DAY
from storage.database import Database
from storage.database.schema import state

MAX_STEP_SECONDS = 3 * SECONDS_PER_DAY
_CATCH_UP_RATE = 2


class RetentionClock:
    def __init__(self, database: Database, retention_days: int) -> None:
        self._database = database
        self._max_step_seconds = get_max_step_seconds(retention_days)
        self._last_reading: tuple[float, float] | None = None  # of this and the monotonic clock

    def advance_time(self) -> float:
        """Return the current time, and store it for the next process."""
        wall_time = time.time()
        monotonic_time = time.monotonic()
        stored_time = read_stored_time(self._database)
        # Start from this process's last reading, so that the progress of processes does not add up.
        last_time, last_monotonic_time = self._last_reading or (stored_time, monotonic_time)
        limit = last_time + _CATCH_UP_RATE * (monotonic_time - last_monotonic_time)
        is_plausible = wall_time <= max(limit, stored_time) + self._max_step_seconds
        now = wall_time if is_plausible else max(limit, stored_time)
        self._last_reading = max(now, stored_time), monotonic_time
        if now > stored_time:
            with self._database.begin_write() as connection:
                update = state.update().where(state.c.retention_clock < now)
                connection.execute(update.values(retention_clock=now))
        return now


def get_max_step_seconds(retention_days: int) -> float:
    """Return the largest gap that is accepted at once: at most a tenth of the retention period."""
    return min(retention_days * SECONDS_PER_DAY / 10 or MAX_STEP_SECONDS, MAX_STEP_SECONDS)


def read_stored_time(database: Database) -> float:
    with database.open_connection() as connection:
        return float(connection.execute(select(state.c.retention_clock)).scalar_one())
