"""The format-independent representation of a file: batches of text columns."""

import hashlib
import marshal
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from operator import itemgetter
from tempfile import SpooledTemporaryFile
from typing import Any, NamedTuple

from storage.errors import BadFileError
from storage.importing.limits import (
    MAX_ROW_LENGTH,
    MEBIBYTE,
    ExpansionBudget,
    build_row_length_error,
)
from storage.transfer.reports import RejectedRow

ROW_BATCH_SIZE = 2000
_MAX_BATCH_LENGTH = 32 * MEBIBYTE
_ROW_OVERHEAD_BYTES = 16  # so that very many tiny rows also exhaust the budget
_MARSHAL_VERSION = 2  # the last one in which equal values give equal bytes

type Cell = str | None  # None if a JSON record lacks the key
type RowErrors = dict[int, str]  # the first error of each invalid row, by its index in the batch


class Layout(NamedTuple):
    header: list[str]
    convert_row: Callable[[list[str]], list[str]] | None = None  # to the columns of `header`


class Batch(NamedTuple):
    line_numbers: Sequence[int]
    columns: Sequence[Sequence[Cell]]
    malformed_rows: Sequence[RejectedRow] = ()  # absent from `line_numbers` and `columns`

    @property
    def row_count(self) -> int:
        return len(self.line_numbers) + len(self.malformed_rows)

    def collect_rejected_rows(self, errors: RowErrors) -> list[RejectedRow]:
        """Return the rows in `errors` and the malformed rows, ordered by line number."""
        invalid_rows: list[RejectedRow] = [
            (self.line_numbers[row], reason, [column[row] for column in self.columns])
            for row, reason in errors.items()
        ]
        return sorted([*invalid_rows, *self.malformed_rows], key=itemgetter(0))


class _Extent(NamedTuple):
    offset: int
    size: int


class Table:
    """A file, parsed once and spooled to disk by column, so that scanning one column is cheap."""

    def __init__(self, name: str, header: list[str], batches: Iterable[Batch]) -> None:
        """Consume `batches`, which may append to `header` meanwhile."""
        self.name = name
        self.header = header
        self.decimal_mark: str | None = None  # from --decimal
        self.is_all_text = False  # whether the format has no numeric type
        self.notes = set[str]()  # warnings for the user
        self._file = SpooledTemporaryFile(MEBIBYTE)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        # For each batch: its line numbers and malformed rows, then each column.
        self._extents: list[list[_Extent]] = []
        digest = hashlib.sha256()
        for line_numbers, columns, malformed_rows in batches:
            values: list[Any] = [(line_numbers, malformed_rows), *map(list, columns)]
            chunks = [marshal.dumps(value, _MARSHAL_VERSION) for value in values]
            self._extents.append(list(map(self._write_chunk, chunks)))
            digest.update(b"".join(chunks[1:]))
        self.digest = digest.hexdigest()

    def iterate_batches(self) -> Iterator[Batch]:
        for extents in self._extents:
            (line_numbers, malformed_rows), *columns = map(self._read_chunk, extents)
            columns += [[None] * len(line_numbers)] * (len(self.header) - len(columns))
            yield Batch(line_numbers, columns, malformed_rows)

    def iterate_column(self, index: int) -> Iterator[str]:
        """Yield the non-empty cells of the column `index`, deduplicated within each batch."""
        for _, *column_extents in self._extents:
            if index < len(column_extents):
                cells = filter(None, dict.fromkeys(self._read_chunk(column_extents[index])))
                yield from filter(None, map(str.strip, cells))

    def _write_chunk(self, chunk: bytes) -> _Extent:
        return _Extent(offset=self._file.tell(), size=self._file.write(chunk))

    def _read_chunk(self, extent: _Extent) -> Any:
        self._file.seek(extent.offset)
        return marshal.loads(self._file.read(extent.size))


def split_batches[Row](
    name: str,
    numbered_rows: Iterable[tuple[int, Row]],
    measure_row: Callable[[Row], int],
    budget: ExpansionBudget,
) -> Iterator[list[tuple[int, Row]]]:
    """Group `numbered_rows` into batches of a bounded count and length, charged to `budget`."""
    batch: list[tuple[int, Row]] = []
    batch_length = 0
    for numbered_row in numbered_rows:
        line_number, row = numbered_row
        if (row_length := measure_row(row)) > MAX_ROW_LENGTH:
            raise build_row_length_error(name, line_number)
        batch.append(numbered_row)
        batch_length += row_length
        if len(batch) == ROW_BATCH_SIZE or batch_length > _MAX_BATCH_LENGTH:
            budget.consume_bytes(batch_length + _ROW_OVERHEAD_BYTES * len(batch))
            yield batch
            batch = []
            batch_length = 0
    if batch:
        budget.consume_bytes(batch_length + _ROW_OVERHEAD_BYTES * len(batch))
        yield batch


def measure_cells(cells: list[str]) -> int:
    return len(",".join(cells))


def build_table_from_rows(
    name: str,
    layout: Layout,
    numbered_rows: Iterable[tuple[int, list[str]]],
    budget: ExpansionBudget,
) -> Table:
    """Build a table of `numbered_rows`. Empty cells after the last named column are ignored."""
    data_rows = _select_data_rows(name, layout, numbered_rows)
    width = max(count for count, column_name in enumerate(layout.header, 1) if column_name.strip())

    def iterate_batches() -> Iterator[Batch]:
        for rows in split_batches(name, data_rows, measure_cells, budget):
            malformed_rows = {
                number: (number, f"expected {width} cells, found {len(cells)}", cells)
                for number, cells in rows
                if len(cells) != width and (len(cells) < width or "".join(cells[width:]).strip())
            }
            line_numbers = [number for number, _ in rows if number not in malformed_rows]
            valid_rows = (cells for number, cells in rows if number not in malformed_rows)
            columns = islice(zip(*valid_rows, strict=False), width)
            yield Batch(line_numbers, list(columns), list(malformed_rows.values()))

    return Table(name, layout.header[:width], iterate_batches())


def _select_data_rows(
    name: str, layout: Layout, numbered_rows: Iterable[tuple[int, list[str]]]
) -> Iterator[tuple[int, list[str]]]:
    """Skip empty rows, and the headers that concatenated exports repeat."""
    header, convert_row = layout
    column_names = set(header)
    for line_number, cells in numbered_rows:
        if not "".join(cells).strip() or cells == header:
            continue
        if cells[0] in column_names and set(cells) == column_names:
            raise BadFileError(
                f"{name}, line {line_number}: the columns change order; split the file"
            )
        yield line_number, convert_row(cells) if convert_row else cells
