"""Builds the line with which an import describes how feedback is interpreted."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat
from typing import Any

from domain.feedback import interpret_histories
from domain.feedback_inference import describe_feedback, index_histories, infer_interpretation
from storage.database import Database
from storage.repositories.histories import FEEDBACK_COLUMNS, sample_events

_SAMPLE_SIZE = 10_000  # reading a whole log would take about as long as importing it


def summarize_feedback(database: Database) -> str | None:
    """Describe the feedback in `database`, or return None if training would read no event."""
    rows, is_whole_log = sample_events(database, _SAMPLE_SIZE)
    if not rows:
        return None
    summary = _describe_rows(rows)
    return summary if is_whole_log else f"In a sample of {len(rows):,} events: {summary}"


def summarize_dry_run_feedback(batches: Iterable[Mapping[str, Sequence[Any]]]) -> str | None:
    """Describe the feedback in `batches`, which hold columns by field name, if they have rows."""
    fields = ["user_id", "session_id", *(column.name for column in FEEDBACK_COLUMNS)]
    rows = [
        row
        for columns in batches
        for row in zip(*(columns.get(field, repeat(None)) for field in fields), strict=False)
    ]
    timestamp_index = fields.index("timestamp")
    rows.sort(key=lambda row: row[timestamp_index] or 0)
    return f"In the first {len(rows):,} events: {_describe_rows(rows)}" if rows else None


def _describe_rows(rows: Iterable[Sequence[Any]]) -> str:
    """Describe `rows`, oldest first, each of which is a user, a session and FEEDBACK_COLUMNS."""
    histories = defaultdict[int | str, list[Any]](list)
    for user, session_id, *event in rows:
        histories[user or session_id].append(event)
    columns = index_histories([*histories.values()])
    interpretation = infer_interpretation(*columns)
    return describe_feedback(interpretation, interpret_histories(interpretation, *columns))
