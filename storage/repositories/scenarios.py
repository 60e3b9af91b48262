"""Stores scenarios, which are named sets of list options."""

from typing import Any

from sqlalchemy import Connection, select

from storage.database import Database
from storage.database.schema import build_catalogue_change, state


def read_scenarios(connection: Connection) -> dict[str, dict[str, Any]]:
    scenarios: dict[str, dict[str, Any]] = connection.execute(
        select(state.c.scenarios)
    ).scalar_one()
    return scenarios


def load_scenarios(database: Database) -> dict[str, dict[str, Any]]:
    with database.open_connection() as connection:
        return read_scenarios(connection)


def save_scenario(database: Database, name: str, options: dict[str, Any] | None) -> None:
    """Store `options` as the scenario `name`, or delete it if they are None."""
    with database.begin_write(exclusive=True) as connection:
        scenarios = read_scenarios(connection)
        if options is None:
            scenarios.pop(name, None)
        else:
            scenarios[name] = options
        connection.execute(build_catalogue_change().values(scenarios=scenarios))
