"""Converts schema version 1's `undo` values to the attribute histories of version 2.

A version 1 value holds one import and the row before it. Both formats are defined here, so that
later changes to the application cannot alter this migration.
"""

from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa

type _Values = dict[str, Any]  # by field

_BATCH_SIZE = 10_000
_COLUMN_TYPES: dict[str, Any] = {
    "key": sa.BigInteger,
    "undo": sa.JSON(none_as_null=True),
    "attributes": sa.JSON,
}


def convert_undo_values(connection: sa.Connection) -> None:
    users = _define_table("users", merged_into=sa.BigInteger)
    # A merge moved the visitor's attributes, and version 1 ignored the remaining `undo` value.
    connection.execute(users.update().where(users.c.merged_into.is_not(None)).values(undo=None))
    items = _define_table("items", available=sa.Boolean, group_id=sa.Text)
    for table, convert_row in ((items, _convert_item), (users, _convert_user)):
        update = table.update().where(table.c.key == sa.bindparam("row_key"))
        statement = sa.select(table).where(table.c.undo.is_not(None)).order_by(table.c.key)
        last_key = 0
        while rows := connection.execute(
            statement.where(table.c.key > last_key).limit(_BATCH_SIZE)
        ).all():
            converted_rows = [
                {"row_key": row.key, "undo": convert_row(row._asdict())} for row in rows
            ]
            connection.execute(update, converted_rows)
            last_key = rows[-1].key


def _define_table(name: str, **extra_types: Any) -> sa.TableClause:
    types = _COLUMN_TYPES | extra_types
    return sa.table(name, *(sa.column(column, type_) for column, type_ in types.items()))


def _convert_item(row: Mapping[str, Any]) -> object:
    previous_row = row["undo"]["was"]
    return _build_histories(row, _encode_values(previous_row) if previous_row else {})


def _convert_user(row: Mapping[str, Any]) -> object:
    return _build_histories(row, _encode_values({"attributes": row["undo"]["was"]}))


def _encode_values(row: Mapping[str, Any]) -> _Values:
    """Return the values of `row`. An attribute is [name, value], under its normalised name."""
    attributes = {
        "".join(filter(str.isalnum, name.casefold())) or name: [name, value]
        for name, value in (row["attributes"] or {}).items()
        if value is not None
    }
    columns = {f".{name}": row[name] for name in ("available", "group_id") if name in row}
    return {**attributes, **columns, ".exists": True}


def _build_histories(row: Mapping[str, Any], old_values: _Values) -> object:
    """Return one history with one write, for the fields in which `row` differs from `old_values`.

    Version 1 did not record which unchanged values the import also asserted, so those stay.
    """
    new_values = _encode_values(row)
    fields = sorted(
        field for field in old_values | new_values if old_values.get(field) != new_values.get(field)
    )
    if not fields:
        return None
    replaced_values = {field: old_values.get(field) for field in fields} if old_values else None
    ignored_values: _Values | None = {} if row["undo"].get("filled") else None
    write = (row["undo"]["import"], replaced_values, ignored_values)
    is_truncated = False
    return [(fields, [write], is_truncated)]
