"""The reader of workbooks, with one table for each sheet."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from itertools import chain, islice
from pathlib import Path

from storage.errors import BadFileError
from storage.importing.formats.decoding import run_decoder
from storage.importing.formats.headers import MAX_HEADER_LINE, HeaderCandidate, find_header
from storage.importing.limits import ExpansionBudget
from storage.importing.parsing.column_names import FieldMapper
from storage.importing.parsing.table import Table, build_table_from_rows

MAX_SHEET_COUNT = 256
_MEMORY_HINT = "delete any stray cells far from the table, or save it as CSV"


def build_sheet_readers(
    name: str, path: Path, content_size: int, mapper: FieldMapper, budget: ExpansionBudget
) -> dict[str, Callable[[], Table]]:
    """Return a reader for each sheet title. `content_size` is the decompressed size in bytes."""

    def read_sheet(sheet_name: str, index: int) -> Table:
        label = f"{sheet_name}: cannot read the sheet"
        arguments = ("read_sheet", str(path), str(index))
        with closing(run_decoder(label, content_size, _MEMORY_HINT, *arguments)) as rows:
            first_rows = list(islice(rows, MAX_HEADER_LINE))
            candidates = [
                HeaderCandidate(row_index, "", cells) for row_index, cells in enumerate(first_rows)
            ]
            skip_count, _, layout = find_header(sheet_name, candidates, mapper)
            numbered_rows = enumerate(chain(first_rows[skip_count:], rows), skip_count + 1)
            return build_table_from_rows(sheet_name, layout, numbered_rows, budget)

    label = f"{name}: cannot read the workbook"
    titles = list(run_decoder(label, content_size, _MEMORY_HINT, "list_sheets", str(path)))
    if len(titles) > MAX_SHEET_COUNT:
        raise BadFileError(f"{name}: it has {len(titles):,} sheets; the limit is {MAX_SHEET_COUNT}")
    return {
        title: partial(read_sheet, f"{name} [{title}]", index) for index, title in enumerate(titles)
    }
