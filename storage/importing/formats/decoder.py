"""A script that decodes workbooks and Parquet: `decoder.py MEMORY_LIMIT FUNCTION ARGUMENT...`.

A few bytes of these formats can make their libraries allocate gigabytes, and calamine then aborts.
So they run in this process, which may grow by MEMORY_LIMIT bytes. Each line of its output is a JSON
array of the function's next results. It imports nothing of Nextpick, so that it starts quickly.
"""

import glob
import resource
import sys
from collections.abc import Iterator
from itertools import batched
from pathlib import Path
from typing import Any

import orjson
import psutil

OUT_OF_MEMORY_STATUS = 3
_ROWS_PER_LINE = 200
_PARQUET_FILE = "read_parquet(?, binary_as_string = true, hive_partitioning = false)"


def _set_memory_limit(memory_limit: int) -> None:
    limit = psutil.Process().memory_info().vms + memory_limit
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
    if soft_limit == resource.RLIM_INFINITY or limit < soft_limit:
        resource.setrlimit(resource.RLIMIT_AS, (limit, hard_limit))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _open_workbook(memory_limit: int, path: str) -> Any:
    from python_calamine import CalamineWorkbook

    _set_memory_limit(memory_limit)
    with Path(path).open("rb") as file:  # given a path, calamine would trust its extension
        return CalamineWorkbook.from_filelike(file)


def list_sheets(memory_limit: int, path: str) -> Iterator[str]:
    yield from _open_workbook(memory_limit, path).sheet_names


def read_sheet(memory_limit: int, path: str, index: str) -> Iterator[list[str]]:
    """Yield each row's cells, and an empty list for an empty row."""
    workbook = _open_workbook(memory_limit, path)
    sheet = workbook.get_sheet_by_name(workbook.sheet_names[int(index)], load_merged_cells=False)
    for row in sheet.iter_rows() if sheet.height else ():
        yield [] if row.count("") == len(row) else list(map(_format_cell, row))


def _format_cell(value: object) -> str:
    """A sheet stores every number as a float, including ids."""
    return str(value).removesuffix(".0") if type(value) is float else str(value)


def read_parquet(memory_limit: int, path: str) -> Iterator[Any]:
    """Yield the header, then rows of text. With nested columns, yield None, then JSON rows."""
    import duckdb

    config: dict[str, Any] = {
        "autoinstall_known_extensions": False,
        "threads": 1,
        "temp_directory": "",
    }
    with duckdb.connect(config=config) as connection:
        connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
        _set_memory_limit(memory_limit)
        parameters = [glob.escape(str(Path(path).resolve()))]
        try:
            schema = connection.execute(f"DESCRIBE FROM {_PARQUET_FILE}", parameters).fetchall()
            is_nested = any(
                column_type.endswith("]") or "STRUCT" in column_type
                for _, column_type, *_ in schema
            )
            yield None if is_nested else [column for column, *_ in schema]
            columns = "to_json(whole_row)" if is_nested else "coalesce(COLUMNS(*)::VARCHAR, '')"
            connection.execute(f"SELECT {columns} FROM {_PARQUET_FILE} whole_row", parameters)
            while rows := connection.fetchmany(_ROWS_PER_LINE):
                yield from rows
        except duckdb.OutOfMemoryException:
            raise MemoryError from None


def write_results(memory_limit: str, function_name: str, *arguments: str) -> None:
    functions: dict[str, Any] = {
        each.__name__: each for each in (list_sheets, read_sheet, read_parquet)
    }
    results = functions[function_name](int(memory_limit), *arguments)
    try:
        for batch in batched(results, _ROWS_PER_LINE, strict=False):
            sys.stdout.buffer.write(orjson.dumps(batch, option=orjson.OPT_APPEND_NEWLINE))
    except MemoryError:
        sys.exit(OUT_OF_MEMORY_STATUS)
    except Exception as error:
        sys.exit(str(error).partition("\n")[0])


if __name__ == "__main__":
    write_results(*sys.argv[1:])
