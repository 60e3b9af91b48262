"""Stores experiments, and sums their metrics over each arm's units."""

import math
import time
from collections.abc import Callable, Collection
from itertools import batched
from typing import Any, NamedTuple

from sqlalchemy import (
    ColumnElement,
    Connection,
    Double,
    Integer,
    Subquery,
    case,
    func,
    select,
)

from storage.database import Database
from storage.database.schema import build_catalogue_change, events, experiments, shown, users
from storage.repositories.served_lists import ClickRule, is_click


class ExperimentRecord(NamedTuple):
    name: str
    design: dict[str, Any]
    started_at: float
    stopped_at: float | None
    results: dict[str, Any] | None  # a snapshot, taken when it was stopped


class MetricSums(NamedTuple):
    """The sums of one metric, which has one value for each user or session."""

    users: int = 0
    nonzero_count: int = 0
    total: float = 0.0
    sum_of_squares: float = 0.0


def list_experiments(database: Database) -> list[ExperimentRecord]:
    """Return all experiments, newest first."""
    with database.open_connection() as connection:
        return _read_experiments(connection)


def read_running_experiments(connection: Connection) -> list[ExperimentRecord]:
    return [record for record in _read_experiments(connection) if record.stopped_at is None]


def start_experiment(
    database: Database,
    name: str,
    design: dict[str, Any],
    validate: Callable[[list[ExperimentRecord]], None],
) -> None:
    """Store the experiment `name`, unless `validate` raises when given the existing ones."""
    with database.begin_write(exclusive=True) as connection:
        validate(_read_experiments(connection))
        row = {"name": name, "design": design, "started_at": time.time()}
        connection.execute(experiments.insert().values(row))
        connection.execute(build_catalogue_change())


def stop_experiment(database: Database, name: str, results: dict[str, Any]) -> None:
    is_running = (experiments.c.name == name) & experiments.c.stopped_at.is_(None)
    with database.begin_write(exclusive=True) as connection:
        values = {"stopped_at": time.time(), "results": results}
        connection.execute(experiments.update().where(is_running).values(values))
        connection.execute(build_catalogue_change())


def _read_experiments(connection: Connection) -> list[ExperimentRecord]:
    rows = connection.execute(select(experiments).order_by(experiments.c.started_at.desc()))
    return [ExperimentRecord(*row) for row in rows]


def sum_metrics_by_arm(
    database: Database, name: str, click_rule: ClickRule, purchase_types: Collection[str]
) -> dict[str, dict[str, MetricSums]]:
    """Return the sums of each metric of the experiment `name`, by arm and then by metric.

    The unit is a user, or a session whose requests named no user.
    """
    exposures = _select_exposures(name, click_rule)
    revenue = _select_revenue(name, exposures, purchase_types)
    units = (
        select(exposures, revenue.label("revenue"))
        .where(exposures.c.exposure_rank == 1)
        .cte()
        .prefix_with("MATERIALIZED")
    )
    metrics: dict[str, ColumnElement[Any]] = {
        "lists": units.c.list_count,
        "click_through": units.c.clicked_count.cast(Double) / units.c.list_count,
        "conversion": units.c.revenue.is_not(None).cast(Integer),
        "revenue": func.coalesce(units.c.revenue, 0),
    }
    statement = select(units.c.arm).group_by(units.c.arm)
    for metric in metrics.values():
        value = metric.cast(Double)
        statement = statement.add_columns(
            func.count(), func.count().filter(value != 0), func.sum(value), func.sum(value * value)
        )
    with database.open_connection(math.inf) as connection:
        rows = connection.execute(statement).all()
    sums_by_arm = {}
    for row in rows:
        sums = map(MetricSums._make, batched(row[1:], len(MetricSums._fields), strict=True))
        sums_by_arm[row.arm] = dict(zip(metrics, sums, strict=True))
    return sums_by_arm


def _select_exposures(name: str, click_rule: ClickRule) -> Subquery:
    """Select a row for each id and arm of the experiment `name`, with the totals of its unit.

    A merged visitor and their account are one unit. Its first arm has `exposure_rank` 1.
    """
    group_columns = shown.c["user_id", "arm", "session_id"]
    was_clicked = select(events.c.id).where(is_click(click_rule)).exists()
    groups = (
        select(
            *group_columns,
            func.min(shown.c.shown_at).label("first_shown_at"),
            func.count().label("list_count"),
            func.count().filter(was_clicked).label("clicked_count"),
        )
        .where(shown.c.experiment == name)
        .group_by(*group_columns)
        .subquery()
    )
    user_key = func.coalesce(users.c.merged_into, users.c.key)
    unit = (user_key, case((user_key.is_(None), groups.c.user_id)), groups.c.session_id)
    totals = (
        func.sum(column).over(partition_by=unit).label(column.name)
        for column in groups.c["list_count", "clicked_count"]
    )
    rank = func.row_number().over(partition_by=unit, order_by=groups.c.first_shown_at)
    return (
        select(user_key.label("user_key"), *groups.c["session_id", "arm", "first_shown_at"])
        .add_columns(*totals, rank.label("exposure_rank"))
        .outerjoin_from(groups, users, users.c.user_id == groups.c.user_id)
        .subquery()
    )


def _select_revenue(
    name: str, exposures: Subquery, purchase_types: Collection[str]
) -> ColumnElement[Any]:
    """Select the revenue of each row of `exposures` after its first list; NULL if no purchase."""
    price = func.coalesce(events.c.price, 0)
    quantity = func.coalesce(events.c.quantity, 1)
    is_attributed = (
        select(shown.c.arm)
        .where(shown.c.request_id == events.c.request_id, shown.c.experiment == name)
        .exists()
    )
    # `shown_at` comes from the request id, which is rounded down to the millisecond.
    is_later = events.c.timestamp >= exposures.c.first_shown_at + 1000
    revenue = select(func.sum(price * quantity)).where(
        is_later | is_attributed,
        events.c.type.in_(purchase_types),
        quantity > 0,
        func.abs(price) + func.coalesce(events.c.quantity, 0) < 1e12,
    )
    by_user = revenue.where(events.c.user_key == exposures.c.user_key).scalar_subquery()
    by_session = revenue.where(events.c.session_id == exposures.c.session_id).scalar_subquery()
    return case((exposures.c.session_id.is_(None), by_user), else_=by_session)
