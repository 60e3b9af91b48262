"""The pages that search for and show items and users."""

import time
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.concurrency import run_in_threadpool

from app.dashboard.pages import render_page
from app.dashboard.playground import fetch_preview
from app.errors import NotFoundError
from app.serving.requests import ListRequest
from app.serving.worker import get_worker
from domain.events import Id
from storage.repositories import user_search

router = APIRouter(prefix="/dashboard")

_PAGE_SIZE = 50
_SEARCH_TIMEOUT_SECONDS = 0.3

_SearchText = Annotated[str, Query(alias="q", max_length=256, pattern=r"^[^\x00]*$")]
_IdParameter = Annotated[Id, Query(alias="id")]


async def _refresh_worker(request: Request) -> None:
    await get_worker(request).refresh_state()


@router.get("/items", dependencies=[Depends(_refresh_worker)])
def search_items(
    request: Request, search_text: _SearchText = "", start: Annotated[int, Query(ge=0)] = 0
) -> Response:
    """Scan the worker's catalogue from row `start`. It also has items that only events name."""
    catalogue = get_worker(request).model_manager.catalogue
    terms = search_text.casefold().split()
    exact_row = catalogue.row_by_item_id.get(search_text.strip())
    item_count = len(catalogue.is_available)
    matching_rows = [] if exact_row is None or start else [exact_row]
    deadline = time.monotonic() + _SEARCH_TIMEOUT_SECONDS
    row = start
    while row < item_count and len(matching_rows) < _PAGE_SIZE and time.monotonic() < deadline:
        text = f"{catalogue.item_ids[row]} {[*catalogue.attributes[row].values()]}".casefold()
        if row != exact_row and all(term in text for term in terms):
            matching_rows.append(row)
        row += 1
    return render_page(
        request,
        "items",
        search_text=search_text,
        items=[
            (catalogue.item_ids[match], catalogue.is_available[match]) for match in matching_rows
        ],
        item_count=item_count,
        next_row=row if row < item_count else 0,
    )


@router.get("/item")
async def show_item(request: Request, item_id: _IdParameter) -> Response:
    previews = {
        mode: await fetch_preview(
            request, ListRequest("similar", {"mode": mode}, item_ids=[item_id])
        )
        for mode in ("alike", "together")
    }
    catalogue = get_worker(request).model_manager.catalogue
    if (row := catalogue.row_by_item_id.get(item_id)) is None:
        raise NotFoundError(f"there is no item {item_id!r}")
    return render_page(
        request,
        "item",
        item_id=item_id,
        previews=previews,
        is_available=catalogue.is_available[row],
        group_id=catalogue.group_id_by_row.get(row),
    )


@router.get("/users")
def search_users(request: Request, search_text: _SearchText = "") -> Response:
    users = user_search.search_users(get_worker(request).database, search_text.strip(), _PAGE_SIZE)
    return render_page(
        request,
        "users",
        search_text=search_text,
        users=users,
        is_truncated=len(users) == _PAGE_SIZE,
    )


@router.get("/user")
async def show_user(request: Request, user_id: _IdParameter) -> Response:
    database = get_worker(request).database
    users = await run_in_threadpool(user_search.search_users, database, user_id, limit=1)
    if not users or users[0].user_id != user_id:
        raise NotFoundError(f"there is no user {user_id!r}")
    history = await run_in_threadpool(user_search.read_latest_events, database, user_id, _PAGE_SIZE)
    preview = await fetch_preview(request, ListRequest("recommend", user_id=user_id))
    return render_page(request, "user", user=users[0], history=history, preview=preview)
