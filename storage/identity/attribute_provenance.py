"""Which imports assert each value of an item or a user, so that they can be undone in any order.

A record's values are those that replaying its remaining writes would give. Only the current values
are stored whole: each import's write holds the values that it replaced, and an undo reconstructs
the asserted ones from them. A live write cannot be undone, so it deletes the history of its fields.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from domain.attributes import normalise_attribute_name
from storage.errors import StorageError

MAX_HISTORY_LENGTH = 32
# No normalised attribute name mixes punctuation and letters, so these cannot collide with one.
EXISTS, AVAILABLE, GROUP_ID = ".exists", ".available", ".group_id"

Values = dict[str, Any]  # by field; an attribute's is [name, value], and None is no value
# The import's id; the values that it replaced, or None if the record was new; and, only for a fill,
# the values that it offered for fields that already had another.
_Write = tuple[int, Values | None, Values | None]
# Fields that the same imports assert, their writes from the oldest, and whether any was dropped.
History = tuple[Sequence[str], Sequence[_Write], bool]


class UndoDepthError(StorageError):
    """An undo would restore a value that is older than the stored history."""


class Record(NamedTuple):
    values: Values
    histories: Sequence[History] = ()  # no field is in two; stored in the `undo` column


def encode_values(row: Mapping[str, Any]) -> Values:
    """Return the values that `row`, a stored row or a change to one, asserts."""
    values: Values = {
        normalise_attribute_name(name): None if value is None else [name, value]
        for name, value in (row.get("attributes") or {}).items()
    }
    if "available" in row:
        values[AVAILABLE] = row["available"]
    if "group_id" in row:
        values[GROUP_ID] = row["group_id"]
    values[EXISTS] = True
    return values


def decode_attributes(values: Values) -> dict[str, Any]:
    return {value[0]: value[1] for value in values.values() if type(value) is list}


def find_removed_names(before: Values, after: Values) -> list[str]:
    """Return the names of the attributes that have a value in `before` and none in `after`."""
    removed_values = {field: value for field, value in before.items() if not after.get(field)}
    return list(decode_attributes(removed_values))


def apply_write(
    record: Record, asserted: Values, import_id: int | None, *, is_fill: bool = False
) -> Record:
    """Return `record` after the import `import_id`, or a live write if None, sets `asserted`.

    With `is_fill`, only the fields that have no value are set.
    """
    before = record.values
    if is_fill:
        after = before | {field: asserted[field] for field in asserted if not before.get(field)}
    else:
        after = before | asserted
    histories, affected_histories = _split_histories(record.histories, asserted)
    if import_id is None:
        return Record(after, histories)
    is_changed = after != before
    for history in affected_histories:
        fields = history[0]
        replaced_values: Values | None = {} if before else None
        if before and is_changed:
            replaced_values = {
                field: before.get(field) for field in fields if before.get(field) != after[field]
            }
        ignored_values = None
        if is_fill:
            ignored_values = {
                field: asserted[field] for field in fields if asserted[field] != after[field]
            }
        histories.append(_append_write(history, (import_id, replaced_values, ignored_values)))
    return Record(after, histories)


def _split_histories(
    histories: Sequence[History], asserted: Values
) -> tuple[list[History], list[History]]:
    """Return the histories of the other fields, and those that cover the asserted fields."""
    unaffected = list[History]()
    affected = list[History]()
    untracked_fields = set(asserted)
    for history in histories:
        if untracked_fields.issuperset(fields := history[0]):
            affected.append(history)
        elif untracked_fields.isdisjoint(fields):
            unaffected.append(history)
        else:
            affected.append(
                _select_fields(history, [field for field in fields if field in asserted])
            )
            unaffected.append(
                _select_fields(history, [field for field in fields if field not in asserted])
            )
        untracked_fields.difference_update(fields)
    if untracked_fields:
        affected.append((sorted(untracked_fields), (), False))
    return unaffected, affected


def _append_write(history: History, write: _Write) -> History:
    fields, writes, is_truncated = history
    if len(writes) < MAX_HISTORY_LENGTH:
        return fields, [*writes, write], is_truncated
    # Fills that change nothing must not evict the write that the values come from.
    if write[1] == {} and all(ignored is not None for _, _, ignored in (*writes[1:], write)):
        return fields, writes, True
    return fields, [*writes[1:], write], True


def _select_fields(history: History, fields: Sequence[str]) -> History:
    def select_values(values: Values | None) -> Values | None:
        return values and {field: values[field] for field in fields if field in values}

    _, writes, is_truncated = history
    selected_writes = [
        (import_id, select_values(replaced_values), select_values(ignored_values))
        for import_id, replaced_values, ignored_values in writes
    ]
    return fields, selected_writes, is_truncated


def has_import(histories: Sequence[History], import_id: int) -> bool:
    return any(write[0] == import_id for _, writes, _ in histories for write in writes)


def revert_import(record: Record, import_id: int) -> Record:
    """Return `record` as it would be if the import `import_id` had not written to it."""
    values = dict(record.values)
    histories = list[History]()
    for history in record.histories:
        is_truncated = history[2]
        replayed = _replay_other_writes(import_id, history, record.values)
        if is_truncated and not replayed.histories:
            raise UndoDepthError(
                f"cannot undo import {import_id}: a value keeps the history of only "
                f"{MAX_HISTORY_LENGTH} imports, and the others of them are already undone; "
                "import a file with the correct values"
            )
        values |= replayed.values
        histories += [(fields, writes, is_truncated) for fields, writes, _ in replayed.histories]
    return Record(values, histories)


def _replay_other_writes(import_id: int, history: History, current_values: Values) -> Record:
    """Return the fields of `history` as its writes, without that of `import_id`, leave them."""
    fields, writes, _ = history
    values = {field: current_values.get(field) for field in fields}
    remaining_writes = []
    for writer_id, replaced_values, ignored_values in reversed(writes):
        if writer_id != import_id:
            remaining_writes.append(
                (writer_id, values | (ignored_values or {}), ignored_values is not None)
            )
        values = dict.fromkeys(fields) if replaced_values is None else values | replaced_values
    record = Record(values)
    for writer_id, asserted, is_fill in reversed(remaining_writes):
        record = apply_write(record, asserted, writer_id, is_fill=is_fill)
    return record


def merge_records(target: Record, source: Record) -> Record:
    """Return `target` with the values that only `source` has, each with its history."""
    moved_values = {
        field: value
        for field, value in source.values.items()
        if value and not target.values.get(field)
    }
    values, histories = apply_write(target, moved_values, None)
    inherited_histories = [
        _select_fields(history, fields)
        for history in source.histories
        if (fields := [field for field in history[0] if field in moved_values])
    ]
    return Record(values, [*histories, *inherited_histories])


def remove_values(record: Record, values: Values) -> Record:
    """Remove `values` from `record`, and from its histories, so that no undo restores them."""
    for field, value in values.items():
        if record.values.get(field) == value:
            record = apply_write(record, {field: None}, None)
            continue
        other_histories, [(fields, writes, _)] = _split_histories(record.histories, {field: None})
        for index, (import_id, replaced_values, ignored_values) in enumerate(writes):
            if replaced_values and replaced_values.get(field) == value:
                kept_writes = [(import_id, {field: None}, ignored_values), *writes[index + 1 :]]
                record = Record(record.values, [*other_histories, (fields, kept_writes, False)])
    return record
