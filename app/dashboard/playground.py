"""The playground page, which previews lists with any rules and compares two versions."""

from typing import Any

import orjson
from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool

from app.dashboard.pages import HANDLED_ERRORS, describe_error, render_page
from app.http.schemas import SessionBody
from app.serving.requests import ListRequest
from app.serving.worker import get_worker
from engine.explanations import REASON_DESCRIPTIONS
from storage.database import Database
from storage.repositories import user_search, versions

router = APIRouter(prefix="/dashboard")

_BODY_FIELDS = ("user_id", "scenario", "filter", "boost", "diversify", "model_version")
_COMPARISON_FIELD = "beside"


@router.get("/playground")
async def show_playground(request: Request) -> Response:
    worker = get_worker(request)
    fields = {
        name: value
        for name in (*_BODY_FIELDS, _COMPARISON_FIELD)
        if (value := request.query_params.get(name, "").strip())
    }
    clicked_ids = request.query_params.getlist("click")
    bodies = [{name: fields[name] for name in _BODY_FIELDS if name in fields}]
    if _COMPARISON_FIELD in fields:
        bodies.append(bodies[0] | {"model_version": fields[_COMPARISON_FIELD]})
    previews = []
    status_code = 200
    error_message = None
    try:
        for body in bodies:
            previews.append(await fetch_preview(request, _build_request(body, clicked_ids)))
    except HANDLED_ERRORS as error:
        status_code, error_message = describe_error(error)
    stored_context = await run_in_threadpool(
        _load_context,
        worker.database,
        user_id=None if error_message else fields.get("user_id"),
        needs_examples=not (fields or clicked_ids),
    )
    return render_page(
        request,
        "playground",
        status_code,
        fields=fields,
        clicked_ids=clicked_ids,
        previews=previews,
        error=error_message,
        reasons=REASON_DESCRIPTIONS,
        scenarios=sorted(worker.model_manager.scenarios),
        **stored_context,
    )


async def fetch_preview(request: Request, list_request: ListRequest) -> Any:
    """Return the response to `list_request`, without logging it or applying an experiment."""
    (response,) = await get_worker(request).process_requests([list_request])
    return orjson.loads(response.finalize_body(""))


def _build_request(fields: dict[str, str], clicked_ids: list[str]) -> ListRequest:
    body = SessionBody.model_validate({**fields, "items": clicked_ids, "explain": True})
    return ListRequest(
        "session" if clicked_ids else "recommend",
        body.get_explicit_options(),
        body.user_id,
        item_ids=clicked_ids,
    )


def _load_context(database: Database, user_id: str | None, needs_examples: bool) -> dict[str, Any]:
    return {
        "versions": [record.version for record in versions.list_versions(database)],
        "example_users": user_search.search_users(database, "", limit=5) if needs_examples else [],
        "history": user_search.read_latest_events(database, user_id, limit=10) if user_id else [],
    }
