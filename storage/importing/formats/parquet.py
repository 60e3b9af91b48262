"""The reader of Parquet, which DuckDB decodes in a child process."""

from contextlib import closing
from pathlib import Path

import orjson

from storage.errors import BadFileError
from storage.importing.formats.decoding import run_decoder
from storage.importing.formats.json_records import build_table_from_records, parse_json
from storage.importing.limits import MEBIBYTE, ExpansionBudget
from storage.importing.parsing.column_names import FieldMapper
from storage.importing.parsing.table import Batch, Table, measure_cells, split_batches

_MEMORY_HINT = "write it with smaller values or row groups"
_MIN_CONTENT_SIZE = 32 * MEBIBYTE  # DuckDB decodes 2,048 rows at a time, however small the file


def read_parquet(name: str, path: Path, mapper: FieldMapper, budget: ExpansionBudget) -> Table:
    label = f"{name}: cannot read it as Parquet"
    content_size = max(path.stat().st_size, _MIN_CONTENT_SIZE)
    with closing(run_decoder(label, content_size, _MEMORY_HINT, "read_parquet", str(path))) as rows:
        header = next(rows)
        numbered_rows = enumerate(rows, 1)
        if header is None:  # the file has nested columns, so each row is one JSON text
            try:
                records = ((number, parse_json(name, text)) for number, (text,) in numbered_rows)
                return build_table_from_records(name, records, mapper, budget)
            except orjson.JSONDecodeError as error:
                raise BadFileError(f"{label}: {error}") from None
        batches = split_batches(name, numbered_rows, measure_cells, budget)
        return Table(name, header, map(_transpose_rows, batches))


def _transpose_rows(numbered_rows: list[tuple[int, list[str]]]) -> Batch:
    line_numbers, rows = zip(*numbered_rows, strict=True)
    return Batch(list(line_numbers), list(zip(*rows, strict=True)))
