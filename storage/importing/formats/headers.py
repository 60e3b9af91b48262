"""Detection of the header, which may follow title lines."""

from collections.abc import Sequence
from typing import NamedTuple

from storage.errors import TableMismatchError
from storage.importing.formats.movielens import detect_layout
from storage.importing.parsing.column_names import FieldMapper
from storage.importing.parsing.table import Layout

MAX_HEADER_LINE = 50


class HeaderCandidate(NamedTuple):
    """One of the first lines, split by one separator."""

    line_index: int
    separator: str
    cells: list[str]

    @property
    def value_count(self) -> int:
        return sum(map(bool, self.cells))


def find_header(
    name: str, candidates: Sequence[HeaderCandidate], mapper: FieldMapper
) -> tuple[int, str, Layout]:
    """Return the number of lines before the first data row, the separator, and the layout."""
    candidates = [candidate for candidate in candidates if "".join(candidate.cells).strip()]
    if not candidates:
        raise TableMismatchError(f"{name}: the file is empty")
    tabular_separators = set[str]()  # those that split an earlier line into a table row
    for candidate in candidates:
        line_index, separator, cells = candidate
        if candidate.value_count > 1 and not mapper.find_missing_fields(cells):
            return line_index + 1, separator, Layout(cells)
        # Only a table's first row can start a headerless file. A title has fewer cells.
        if separator not in tabular_separators and (layout := detect_layout(mapper.kind, cells)):
            return line_index, separator, layout
        if candidate.value_count > 2:
            tabular_separators.add(separator)
    # The widest line is the header of a single id column, or else gives the most useful error.
    line_index, separator, cells = max(candidates, key=lambda candidate: candidate.value_count)
    mapper.require_columns(name, cells)
    return line_index + 1, separator, Layout(cells)
