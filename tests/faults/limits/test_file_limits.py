"""Small files that expand without bound are refused under caps on memory, CPU time and disk."""

import bz2
import gzip
import io
import lzma
import subprocess
import sys
import zipfile
from compression import zstd

import duckdb
import openpyxl
import pytest

from tests.support.service import ADMIN_HEADERS, Nextpick

MEBIBYTE = 2**20
HEADER = b"user_id,item_id\n"
CAPPED_IMPORT = """
import resource, sys
from pathlib import Path
for name, cap in {"AS": 2**31, "CPU": 20, "FSIZE": 2**28}.items():
    resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (cap, cap))
from storage.errors import BadFileError
from storage.importing.events import import_events
try:
    import_events(None, [Path(sys.argv[1])], {})
except BadFileError as error:
    print(error)
"""


def build_compression_bomb(module, start=HEADER, filler=b"a"):
    """Concatenated streams decompress as one: 4 GiB here."""
    return module.compress(start) + module.compress(filler * 4 * MEBIBYTE) * 1024


def build_zip(members, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(output := io.BytesIO(), "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return output.getvalue()


def build_workbook(cells=None, sheet_count=1):
    book = openpyxl.Workbook()
    for row in (["user_id", "item_id"], ["u", "a"]):
        book.active.append(row)
    for address, value in (cells or {}).items():
        book.active[address] = value
    for _ in range(sheet_count - 1):
        book.create_sheet()
    book.save(output := io.BytesIO())
    return output.getvalue()


def replace_in_workbook(old, new):
    with zipfile.ZipFile(io.BytesIO(build_workbook())) as archive:
        return build_zip({n: archive.read(n).replace(old, new) for n in archive.namelist()})


def build_parquet(directory, item_expression, row_count):
    query = f"SELECT 'u' user_id, {item_expression} item_id FROM range({row_count})"
    options = "COMPRESSION zstd, ROW_GROUP_SIZE 10000000"
    duckdb.execute(f"COPY ({query}) TO '{directory}/bomb.parquet' ({options})")
    return (directory / "bomb.parquet").read_bytes()


EXPANSION = "it expands to over"
ROW_LENGTH = "a row may have at most"
MEMORY = "MiB of memory"
CASES = {
    **{
        module.__name__: (lambda _, module=module: build_compression_bomb(module), EXPANSION)
        for module in (bz2, lzma, zstd)
    },
    "gzip": (lambda _: gzip.compress(HEADER + b"a" * 80 * MEBIBYTE), EXPANSION),
    "zip": (lambda _: build_zip({"a": HEADER + b"a" * 80 * MEBIBYTE}), EXPANSION),
    "zip-of-bombs": (
        lambda _: build_zip(dict.fromkeys("abcd", zstd.compress(b"\0" * 30 * MEBIBYTE))),
        EXPANSION,
    ),
    "zip-of-empty-files": (
        lambda _: zstd.compress(build_zip(dict.fromkeys(map(str, range(10_000)), ""))),
        EXPANSION,
    ),
    "one-line": (lambda _: zstd.compress(HEADER + b"a" * 60 * MEBIBYTE), f"line 2: {ROW_LENGTH}"),
    "one-row-of-many-lines": (
        lambda _: zstd.compress(HEADER + (b'"' + b"a" * 999 + b'\n",') * 50_000),
        f"line 2: {ROW_LENGTH}",
    ),
    "json-values": (
        lambda _: zstd.compress(b"[" + b"{}," * 20_000_000 + b"{}]"),
        "16,000,000 values",
    ),
    "json-shared-field": (
        lambda _: b'{"user":"%b","items":[%b{}]}' % (b"u" * 100_000, b'{"item":1},' * 10_000),
        EXPANSION,
    ),
    "xlsx-stray-cell": (lambda _: build_workbook({"ZZ140000": "x"}), "stray cells"),
    "xlsx-padding": (
        lambda _: replace_in_workbook(b"<sheetData>", b"<sheetData>" + b" " * 80 * MEBIBYTE),
        EXPANSION,
    ),
    "xlsx-sheets": (lambda _: build_workbook(sheet_count=300), "the limit is 256"),
    "parquet-rows": (lambda path: build_parquet(path, "repeat('a', 99)", 700_000), EXPANSION),
    "parquet-dictionary": (
        lambda path: build_parquet(path, "repeat('a', 9999)", 20_000),
        EXPANSION,
    ),
    "parquet-value": (lambda path: build_parquet(path, "repeat('a', 9999999)", 1), ROW_LENGTH),
    "parquet-values": (lambda path: build_parquet(path, "repeat('a', 999999)", 200), MEMORY),
}


@pytest.mark.parametrize(("build_content", "expected"), CASES.values(), ids=CASES)
def test_oversized_file_is_refused_under_resource_caps(tmp_path, build_content, expected):
    (path := tmp_path / "file").write_bytes(build_content(tmp_path))
    command = [sys.executable, "-c", CAPPED_IMPORT, path]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (0, "")
    assert expected in result.stdout


def test_command_and_routes_refuse_oversized_input(tmp_path):
    shop = Nextpick(tmp_path)
    bomb = build_compression_bomb(zstd)
    (tmp_path / "bomb.zst").write_bytes(bomb)
    assert EXPANSION in shop.run_command("import", "bomb.zst", "--dry-run", exit_code=2).stderr
    with shop.run_server() as api:
        for content, expected in [(bomb, EXPANSION), (build_workbook({"ZZ140000": "x"}), MEMORY)]:
            response = api.post("/admin/imports", content=content, headers=ADMIN_HEADERS)
            assert response.status_code == 422
            assert expected in response.text
        statuses = []
        for prefix in "ab":
            attributes = {f"{prefix}{index}": "x" * 50_000 for index in range(15)}
            body = {"items": [{"item_id": "a", "attributes": attributes}]}
            statuses.append(api.put("/items", json=body).status_code)
        assert statuses == [200, 422]
