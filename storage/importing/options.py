"""The options that imports of every kind share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from storage.errors import BadFileError


@dataclass(frozen=True)
class ImportOptions:
    encoding: str = "utf-8-sig"  # of text without a byte-order mark
    sheets: Sequence[str] = ()  # by default, every sheet that has the required columns
    rejects_path: Path | None = None  # created only if a row is rejected
    replace: bool = False  # marks the items that the files lack as unavailable
    force: bool = False  # lets `replace` remove any share of the catalogue
    decimal: Literal["point", "comma"] | None = None
    display_names: Mapping[Path, str] = field(default_factory=dict)  # of uploaded files

    def __post_init__(self) -> None:
        try:
            "text".encode(self.encoding)
        except LookupError, ValueError:
            raise BadFileError(
                f"--encoding: there is no {self.encoding!r}; try cp1252 or utf-16"
            ) from None


DEFAULT_OPTIONS = ImportOptions()
