"""The results of an import or a restore: row counts, column mappings and rejected rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from storage.errors import BadFileError
from storage.transfer.rejects import append_rows

_MAX_REASON_COUNT = 10

# Line number, reason and cells. A plain tuple, because `marshal` serialises no subclass.
type RejectedRow = tuple[int, str, Sequence[str | None]]


@dataclass
class FileReport:
    name: str
    columns: dict[str, str]  # the column name of each field
    rejects_path: Path | None = None
    attributes: list[str] = field(default_factory=list)
    read_count: int = 0
    rejected_count: int = 0
    reasons: list[str] = field(default_factory=list)  # of the first rejected rows

    def record_rows(self, row_count: int, rejected_rows: Sequence[RejectedRow]) -> None:
        """Count `row_count` rows, and append those in `rejected_rows` to the rejects file."""
        self.read_count += row_count
        self.rejected_count += len(rejected_rows)
        for line_number, reason, _ in rejected_rows[: _MAX_REASON_COUNT - len(self.reasons)]:
            self.reasons.append(f"{self.name}, line {line_number}: {reason}")
        if rejected_rows and self.rejects_path:
            rows = (
                [self.name, str(line_number), reason, *cells]
                for line_number, reason, cells in rejected_rows
            )
            append_rows(self.rejects_path, rows)

    def check_rejected_share(self) -> None:
        """Raise `BadFileError` if over half of the rows were rejected."""
        if 2 * self.rejected_count <= self.read_count:
            return
        summary = f"{self.rejected_count} of {self.read_count} rows are bad, so nothing was stored"
        lines = [f"{self.name}: {summary}", *self.reasons]
        if self.rejects_path:
            lines.append(f"They are all in {self.rejects_path}")
        raise BadFileError("\n".join(lines))


@dataclass(frozen=True)
class ImportReport:
    files: list[FileReport]
    stored_count: int | None  # None after a dry run
    notes: Sequence[str] = ()
    import_id: int | None = None
    # After a dry run of events, the columns of the first batches.
    event_sample: Sequence[Mapping[str, Sequence[Any]]] = ()

    def get_counts(self) -> dict[str, int]:
        """Return the row counts of all files, by their JSON field names."""
        read_count = sum(file.read_count for file in self.files)
        rejected_count = sum(file.rejected_count for file in self.files)
        stored_count = self.stored_count or 0
        is_dry_run = self.stored_count is None
        return {
            "read": read_count,
            "stored": stored_count,
            "duplicates": 0 if is_dry_run else read_count - rejected_count - stored_count,
            "rejected": rejected_count,
        }


def require_rows(reports: Sequence[FileReport]) -> None:
    """Raise `BadFileError` if no file of `reports` has a row."""
    if not any(report.read_count for report in reports):
        raise BadFileError(f"{reports[0].name}: there are no rows under the header")
