"""Lists and undoes imports, for the CLI and the admin routes."""

from datetime import datetime

from pydantic import BaseModel, Field

from app.errors import ConflictError, NotFoundError
from storage.database import Database
from storage.identity.attribute_provenance import UndoDepthError
from storage.repositories import imports
from storage.transfer import undo


class Import(BaseModel):
    import_id: int
    created_at: datetime
    kind: str
    files: list[str]
    rows: int = Field(description="The number of rows that were not rejected.")
    stored: int
    undone_at: datetime | None


class Imports(BaseModel):
    imports: list[Import]


class Undone(BaseModel):
    import_id: int
    undone: int = Field(
        description="The number of events deleted or replaced, or of items or users restored."
    )


def list_imports(database: Database) -> Imports:
    return Imports.model_validate({"imports": imports.list_imports(database)})


def undo_import(database: Database, import_id: int) -> Undone:
    if import_id not in (record["import_id"] for record in imports.list_imports(database)):
        raise NotFoundError(f"there is no import {import_id}; see `nextpick imports list`")
    try:
        row_count = undo.undo_import(database, import_id)
    except UndoDepthError as error:
        raise ConflictError(str(error)) from None
    if row_count is None:
        raise ConflictError(f"import {import_id} has been undone already")
    return Undone(import_id=import_id, undone=row_count)
