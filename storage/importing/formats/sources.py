"""Format detection from a file's content, and extraction of directories and archives."""

import bz2
import gzip
import json
import lzma
import re
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from compression import zstd
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePath
from tempfile import NamedTemporaryFile
from typing import Any

from storage.errors import BadFileError, TableMismatchError
from storage.importing.formats.delimited import read_delimited
from storage.importing.formats.json_records import read_json
from storage.importing.formats.parquet import read_parquet
from storage.importing.formats.xlsx import build_sheet_readers
from storage.importing.limits import MEBIBYTE, ExpansionBudget
from storage.importing.options import ImportOptions
from storage.importing.parsing.column_names import FieldMapper
from storage.importing.parsing.table import Table

_OPENER_BY_SIGNATURE: dict[bytes, Callable[[Path], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd": zstd.open,
}
_READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, zipfile.BadZipFile)
_WORKBOOK_MEMBERS = {"xl/workbook.xml", "xl/workbook.bin", "content.xml"}
_XLS_SIGNATURE = b"\xd0\xcf\x11\xe0"
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*["}]|\s*\[\s*\]\s*$')
_BOM_ENCODINGS = {"utf-8-sig", "utf-16", "utf-32"}
_MAX_NESTING_DEPTH = 3
_MEMBER_OVERHEAD_BYTES = 16 * 1024  # so that very many tiny members also exhaust the budget

type _Readers = Mapping[str, Callable[[], list[Table]]]  # by the name of a file, member or sheet


class Sources:
    """The tables of the input files. A directory, an archive or a workbook may contain several."""

    def __init__(self, paths: Sequence[Path], mapper: FieldMapper, options: ImportOptions) -> None:
        self._mapper = mapper
        self._options = options
        self._skip_reasons: list[str] = []
        self.tables: list[Table] = []
        for path in paths:
            self.tables += self._read_input(options.display_names.get(path, str(path)), path)
        for table in self.tables:
            table.decimal_mark = {"point": ".", "comma": ",", None: None}[options.decimal]

    def collect_notes(self) -> list[str]:
        """Return the warnings for the user. They are complete once the tables have been parsed."""
        notes = [f"Skipped {reason}" for reason in self._skip_reasons]
        notes += [f"{table.name}: {note}" for table in self.tables for note in sorted(table.notes)]
        return notes

    def _read_input(self, name: str, path: Path) -> list[Table]:
        """Read a `path` that the user specified. Each file's budgets depend on its own size."""
        with _translate_errors(name):
            if path.is_dir():
                readers = {
                    file.name: partial(self._read_input, str(file), file)
                    for file in sorted(path.iterdir())
                    if file.is_file() and not _is_hidden(file.name)
                }
                return self._read_matching_tables(name, readers)
            if path.exists() and not path.is_file():  # a pipe cannot be read twice
                with NamedTemporaryFile() as copy, path.open("rb") as pipe:
                    shutil.copyfileobj(pipe, copy)
                    copy.flush()
                    return self._read_input(name, Path(copy.name))
            self._decompression_budget = ExpansionBudget(name, path.stat().st_size)
            self._text_budget = ExpansionBudget(name, path.stat().st_size)
            return self._read_file(name, path, depth=0)

    def _read_file(self, name: str, path: Path, depth: int) -> list[Table]:
        """Read `path`, which was extracted from `depth` nested archives, by its signature."""
        if depth > _MAX_NESTING_DEPTH:
            raise BadFileError(
                f"{name}: archive nesting depth exceeds {_MAX_NESTING_DEPTH}; "
                "extract the archive first"
            )
        with _translate_errors(name):
            with path.open("rb") as file:
                signature = file.read(8)
            for pattern, open_compressed in _OPENER_BY_SIGNATURE.items():
                if re.match(pattern, signature):
                    return self._read_compressed(name, partial(open_compressed, path), depth)
            if signature.startswith(b"PK\x03\x04"):
                return self._read_archive(name, path, depth)
            if signature.startswith(_XLS_SIGNATURE):
                return self._read_workbook(name, path, path.stat().st_size)
            if signature.startswith(b"PAR1"):
                table = read_parquet(name, path, self._mapper, self._text_budget)
            else:
                table = self._read_text(name, path, signature)
        self._mapper.require_columns(name, table.header)
        return [table]

    def _read_compressed(
        self, name: str, open_stream: Callable[[], Any], depth: int
    ) -> list[Table]:
        with NamedTemporaryFile() as copy:
            with open_stream() as stream:
                while chunk := stream.read(MEBIBYTE):
                    self._decompression_budget.consume_bytes(len(chunk))
                    copy.write(chunk)
            copy.flush()
            return self._read_file(name, Path(copy.name), depth + 1)

    def _read_archive(self, name: str, path: Path, depth: int) -> list[Table]:
        with zipfile.ZipFile(path) as archive:
            members = archive.namelist()
            if not _WORKBOOK_MEMBERS.isdisjoint(members):
                content_size = sum(info.file_size for info in archive.infolist())
                self._decompression_budget.consume_bytes(content_size)
                return self._read_workbook(name, path, content_size)
            self._decompression_budget.consume_bytes(_MEMBER_OVERHEAD_BYTES * len(members))

            def open_member(member: str) -> Any:
                try:
                    return archive.open(member)
                except RuntimeError as error:  # encryption, or an unsupported compression method
                    raise BadFileError(f"{name}: {error}; extract the archive first") from None

            def read_member(member: str) -> list[Table]:
                open_stream = partial(open_member, member)
                return self._read_compressed(f"{name} [{member}]", open_stream, depth)

            readers = {
                member: partial(read_member, member)
                for member in members
                if not member.endswith("/") and not _is_hidden(member)
            }
            return self._read_matching_tables(name, readers)

    def _read_workbook(self, name: str, path: Path, content_size: int) -> list[Table]:
        readers = build_sheet_readers(name, path, content_size, self._mapper, self._text_budget)
        for sheet in set(self._options.sheets) - set(readers):
            sheet_list = ", ".join(map(repr, readers))
            raise BadFileError(f"{name}: there is no sheet {sheet!r}; its sheets are {sheet_list}")

        def read_sheet(sheet: str) -> list[Table]:
            return [readers[sheet]()]

        sheets = self._options.sheets or readers
        return self._read_matching_tables(
            name, {sheet: partial(read_sheet, sheet) for sheet in sheets}
        )

    def _read_text(self, name: str, path: Path, signature: bytes) -> Table:
        encoding: str = json.detect_encoding(signature)
        if encoding not in _BOM_ENCODINGS:  # only a byte-order mark overrides --encoding
            encoding = self._options.encoding
        # With surrogate escapes, undecodable bytes are errors only in the cells that are stored.
        with path.open(encoding=encoding, errors="surrogateescape", newline="") as file:
            prefix = file.read(4096)
            file.seek(0)
            if "\0" in "".join(prefix.splitlines()[:2]):
                raise TableMismatchError(
                    f"{name}: not UTF-8 text; save it as CSV UTF-8, or try --encoding utf-16-le"
                )
            read_table = read_json if _JSON_START.match(prefix) else read_delimited
            return read_table(name, file, self._mapper, self._text_budget)

    def _read_matching_tables(self, name: str, readers: _Readers) -> list[Table]:
        """Skip the tables of `readers` that contain other data, such as notes or totals."""
        tables: list[Table] = []
        skip_reasons: list[str] = []
        for read_tables in readers.values():
            try:
                tables += read_tables()
            except TableMismatchError as error:
                skip_reasons.append(str(error))
        if not tables:
            raise TableMismatchError(
                "\n".join(skip_reasons[:10]) or f"{name}: it contains no files"
            )
        if self._mapper.kind != "events":  # an event table also has item and user columns
            event_mapper = FieldMapper("events", {})
            event_tables = [
                table for table in tables if not event_mapper.find_missing_fields(table.header)
            ]
            if len(event_tables) < len(tables):
                skip_reasons += [f"{table.name}: it contains events" for table in event_tables]
                tables = [table for table in tables if table not in event_tables]
        self._skip_reasons += skip_reasons
        return tables


def _is_hidden(path: str) -> bool:
    return PurePath(path).name[:1] in "._"


@contextmanager
def _translate_errors(name: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise BadFileError(f"{name}: {error}; check --encoding") from None
    except _READ_ERRORS as error:
        raise BadFileError(f"{name}: {getattr(error, 'strerror', None) or error}") from None
