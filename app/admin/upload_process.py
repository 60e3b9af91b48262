"""Imports an uploaded file in a child process: `python -P -m app.admin.upload_process PATH`.

The process reads an `Upload` from standard input, and prints the result as JSON.
"""

import json
import sys
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from app.priority import lower_process_priority
from storage.errors import BadFileError, DatabaseDownError
from storage.importing.options import ImportOptions


class Upload(BaseModel, extra="forbid"):
    kind: Literal["events", "items", "users"] = "events"
    name: str = Field(
        "upload", min_length=1, max_length=200, description="The file name in the list of imports."
    )
    map: list[Annotated[str, Field(pattern="=")]] = Field([], description="FIELD=COLUMN")
    dates: Literal["day-first", "month-first"] | None = None
    decimal: Literal["point", "comma"] | None = None
    encoding: str = ImportOptions.encoding
    sheet: list[str] = []
    dry_run: bool = False
    replace: bool = False
    force: bool = False


class FileTaken(BaseModel):
    name: str
    columns: dict[str, str] = Field(description="The column that each field was read from.")
    attributes: list[str]
    reasons: list[str] = Field(description="Why each of the first ten rejected rows was rejected.")


class Imported(BaseModel):
    import_id: int | None = Field(description="Null after a dry run.")
    read: int
    stored: int
    duplicates: int
    rejected: int
    files: list[FileTaken]
    notes: list[str]
    rejects: str | None = Field(description="The file on the server that has every rejected row.")


def _import_upload(upload: Upload, path: Path) -> Imported:
    # Imported here, so that the route can import the schemas without the file parsers.
    from app.admin.feedback_summary import summarize_dry_run_feedback, summarize_feedback
    from app.admin.import_files import create_rejects_path, import_paths
    from app.settings import load_settings
    from storage.database import create_database_client

    database = None if upload.dry_run else create_database_client(load_settings().database)
    rejects_path = create_rejects_path()
    options = ImportOptions(
        encoding=upload.encoding,
        sheets=upload.sheet,
        rejects_path=rejects_path,
        replace=upload.replace,
        force=upload.force,
        decimal=upload.decimal,
        display_names={path: upload.name},
    )
    overrides = dict(pair.split("=", 1) for pair in upload.map)
    ((kind, report),) = import_paths(
        database, upload.kind, [path], overrides, upload.dates, options
    )
    if database and kind == "events":
        feedback_summary = summarize_feedback(database)
    else:
        feedback_summary = summarize_dry_run_feedback(report.event_sample)
    return Imported(
        **report.get_counts(),
        import_id=report.import_id,
        files=[FileTaken.model_validate(file, from_attributes=True) for file in report.files],
        notes=[*report.notes, *filter(None, [feedback_summary])],
        rejects=str(rejects_path) if rejects_path.exists() else None,
    )


def main() -> None:
    lower_process_priority()
    upload = Upload.model_validate_json(sys.stdin.buffer.read())
    try:
        result = _import_upload(upload, Path(sys.argv[1])).model_dump()
    except BadFileError as error:
        result = {"refusal": str(error)}
    except DatabaseDownError as error:
        result = {"outage": str(error)}
    print(json.dumps(result))  # unlike pydantic, it escapes lone surrogates in a column name


if __name__ == "__main__":
    main()
