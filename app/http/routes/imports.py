"""The admin routes that import files and undo imports."""

import asyncio
import json
import subprocess
import sys
from tempfile import NamedTemporaryFile
from typing import Annotated

from fastapi import HTTPException, Query, Request, Response
from starlette.requests import ClientDisconnect

from app.admin import imports
from app.admin.upload_process import Imported, Upload
from app.http.body_limit_middleware import UPLOAD_PATH
from app.http.route_classes import RoleRouter
from app.serving.backpressure import BackpressureLimit
from app.serving.worker import get_worker
from storage.errors import DatabaseDownError

router = RoleRouter(role="admin", tags=["admin"])

_FILE_CONTENT = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
_MAX_CONCURRENT_UPLOADS = 2
_upload_limit = BackpressureLimit(_MAX_CONCURRENT_UPLOADS)


@router.post(
    UPLOAD_PATH, response_model=Imported, openapi_extra={"requestBody": {"content": _FILE_CONTENT}}
)
async def import_file(request: Request, upload: Annotated[Upload, Query()]) -> Response:
    """Import the body, as `nextpick import` imports a file. The response follows the commit."""
    if request.headers.get("content-type", "").startswith("multipart/"):
        raise HTTPException(415, "send the file itself as the body: curl --data-binary @FILE")
    if upload.replace and upload.kind != "items":
        raise HTTPException(422, "replace: requires kind=items")
    with _upload_limit.reserve_capacity(1), NamedTemporaryFile() as file:
        try:
            async for chunk in request.stream():
                await asyncio.to_thread(file.write, chunk)
        except ClientDisconnect:
            raise HTTPException(400, "the client disconnected during the upload") from None
        file.flush()
        if not file.tell():
            raise HTTPException(422, "the body is empty; send the file as the body")
        process = await asyncio.to_thread(
            subprocess.run,
            [sys.executable, "-P", "-m", "app.admin.upload_process", file.name],
            input=upload.model_dump_json().encode(),
            stdout=subprocess.PIPE,
        )
    if process.returncode:
        raise HTTPException(503, "the import process failed; see the server's log, and retry")
    outcome = json.loads(process.stdout)
    if "outage" in outcome:
        raise DatabaseDownError(outcome["outage"])
    if "refusal" in outcome:
        raise HTTPException(422, outcome["refusal"])
    return Response(process.stdout, media_type="application/json")


@router.get(UPLOAD_PATH)
def list_imports(request: Request) -> imports.Imports:
    """List the imports, newest first."""
    return imports.list_imports(get_worker(request).database)


@router.post(UPLOAD_PATH + "/{import_id}/undo")
def undo_import(request: Request, import_id: int) -> imports.Undone:
    """Revert an import, except for data that another import or an API call also supplied."""
    return imports.undo_import(get_worker(request).database, import_id)
