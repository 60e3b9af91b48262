"""Rejects files: the rows that an import refused, as CSV with every cell quoted."""

import csv
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import batched
from os import utime
from pathlib import Path
from typing import Literal, TextIO

from storage.spreadsheets import escape_formula
from storage.temporary_directories import lock_directory

MAX_AGE_DAYS = 30

type ErasedIdFinder = Callable[[set[str]], Collection[str]]

_HEADER = ("file", "line", "reason", "row")
_REDACTED_CELLS = '"the row was removed: it contains the id of an erased user"\r\n'
_RECORD_BATCH_SIZE = 5000
_CELL = re.compile(r'"(?:[^"]++|"")*+"')
_QUOTED_TEXT = re.compile(r'"([^"]*)"')
_SEPARATOR = re.compile(r'[\s,;|:"{}\[\]]+')


def append_rows(path: Path, rows: Iterable[Sequence[str | None]]) -> None:
    """Append `rows` to `path`. Each has a file name, a line number, a reason and the cells."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with lock_directory(path.parent, blocking=True), _open_private_file(path, "a") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_ALL)
        if not path.stat().st_size:
            writer.writerow(_HEADER)
        writer.writerows([escape_formula(cell or "") for cell in row] for row in rows)


def list_files(directory: Path) -> list[Path]:
    return sorted(directory.glob("*.csv"))


def delete_old_files(directory: Path, before: float) -> None:
    for path in list_files(directory):
        with lock_directory(directory, blocking=True):
            if path.exists() and path.stat().st_mtime < before:
                path.unlink()


def redact_rows(path: Path, find_erased_ids: ErasedIdFinder) -> None:
    """Reduce each row that contains an erased id to its file name and line number.

    A rejected row may be malformed, so an id counts in any cell, and inside a cell.
    """
    temporary_path = path.with_name(f".{path.name}.partial")
    with lock_directory(path.parent, blocking=True):
        if not path.exists():
            return
        try:
            if _copy_redacted_rows(path, temporary_path, find_erased_ids):
                status = path.stat()  # the file's age decides when it is deleted
                utime(temporary_path, (status.st_atime, status.st_mtime))
                temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


def _copy_redacted_rows(source: Path, target: Path, find_erased_ids: ErasedIdFinder) -> int:
    redacted_count = 0
    with (
        source.open(encoding="utf-8-sig", errors="replace", newline="") as lines,
        _open_private_file(target, "w") as output,
    ):
        output.write(next(lines, ""))
        for records in batched(_read_records(lines), _RECORD_BATCH_SIZE, strict=False):
            rows = [_CELL.findall(record) for record in records]
            token_sets = [_extract_tokens(cells[3:]) for cells in rows]
            erased_ids = set(find_erased_ids(set().union(*token_sets)))
            for record, cells, tokens in zip(records, rows, token_sets, strict=True):
                is_erased = not erased_ids.isdisjoint(tokens)
                output.write(",".join([*cells[:2], _REDACTED_CELLS]) if is_erased else record)
                redacted_count += is_erased
    return redacted_count


def _read_records(lines: Iterable[str]) -> Iterator[str]:
    """Join the lines of each record. `csv.reader` would refuse a cell over its size limit."""
    parts = []
    quote_count = 0
    for line in lines:
        parts.append(line)
        quote_count += line.count('"')
        if quote_count % 2 == 0:
            yield "".join(parts)
            parts.clear()
    if parts:  # the import was killed in the middle of a cell
        yield "".join(parts) + '"\r\n'


def _extract_tokens(quoted_cells: Iterable[str]) -> set[str]:
    """Return each text that an import could have read as an id."""
    tokens = set[str]()
    for quoted_cell in quoted_cells:
        cell = quoted_cell[1:-1].replace('""', '"').strip()
        tokens.update((cell, cell.removeprefix("'")), _QUOTED_TEXT.findall(cell))
        tokens.update(_SEPARATOR.split(cell))
    return tokens | {token.removesuffix(".0") for token in tokens}


def _open_private_file(path: Path, mode: Literal["a", "w"]) -> TextIO:
    path.touch(mode=0o600)
    return path.open(mode, encoding="utf-8-sig", errors="backslashreplace", newline="")
