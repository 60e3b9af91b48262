"""The reader of delimited text, such as CSV and TSV."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, TextIO

from storage.errors import BadFileError
from storage.importing.formats.headers import MAX_HEADER_LINE, HeaderCandidate, find_header
from storage.importing.limits import MAX_ROW_LENGTH, ExpansionBudget, build_row_length_error
from storage.importing.parsing.column_names import FieldMapper
from storage.importing.parsing.table import Table, build_table_from_rows

_SEPARATORS = (",", "\t", ";", "::", "|")


def read_delimited(name: str, file: TextIO, mapper: FieldMapper, budget: ExpansionBudget) -> Table:
    """Read `file`, after detecting its separator and its header."""
    # The first line and the length of the current row, which may span lines.
    line_number = 1
    row_length = 0

    def read_lines() -> Iterator[str]:
        nonlocal row_length
        while line := file.readline(MAX_ROW_LENGTH + 1):
            if (row_length := row_length + len(line)) > MAX_ROW_LENGTH:
                raise build_row_length_error(name, line_number)
            yield line.removeprefix("\ufeff")  # each concatenated file has a byte-order mark

    lines = read_lines()
    first_lines: list[str] = []
    for line in islice(lines, MAX_HEADER_LINE):
        first_lines.append(line)
        line_number += 1
        row_length = 0
    skip_count, separator, layout = find_header(name, _split_lines(first_lines), mapper)
    width = len(layout.header)

    def read_rows() -> Iterator[tuple[int, list[str]]]:
        nonlocal line_number, row_length
        reader = _create_reader(chain(first_lines[skip_count:], lines), separator, strict=True)
        line_number = skip_count + 1
        try:
            for cells in reader:
                # TSV files rarely escape quotes, so two stray ones can merge several rows.
                if separator == "\t" and _contains_rows("".join(cells), width):
                    raise csv.Error("a quoted cell spans the following rows")
                yield line_number, cells
                line_number = skip_count + reader.line_num + 1
                row_length = 0
        except csv.Error as error:
            raise BadFileError(f"{name}, line {line_number}: {error}; check its quotes") from None

    table = build_table_from_rows(name, layout, read_rows(), budget)
    table.is_all_text = True
    return table


def _split_lines(lines: list[str]) -> list[HeaderCandidate]:
    """Split each of `lines` by each possible separator."""
    # A title such as "user item export" would parse as a header, so a space is the last resort.
    separators = _SEPARATORS if re.search(r"[,;|\t]|::", "".join(lines)) else (",", " ")
    candidates = []
    for index, line in enumerate(lines):
        for separator in separators:
            cells: list[str] = next(_create_reader([line[: csv.field_size_limit()]], separator), [])
            candidates.append(HeaderCandidate(index, separator, cells))
    return candidates


def _contains_rows(text: str, width: int) -> bool:
    return "\n" in text and text.count("\t") >= width - 1


def _create_reader(lines: Iterable[str], separator: str, *, strict: bool = False) -> Any:
    if separator == "::":  # `csv` needs a single character. This format has no quoting.
        lines = (line.replace("::", "\x1f") for line in lines)
        return csv.reader(lines, delimiter="\x1f", quoting=csv.QUOTE_NONE, strict=strict)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
