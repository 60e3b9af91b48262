"""The routes that merge, export and erase one user."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

from fastapi import Body, Request

from app.admin import erasure
from app.errors import ConflictError, InvalidOptionError, NotFoundError
from app.http.route_classes import RoleRouter
from app.http.schemas import AffectedEventCount, MergeBody, UserData
from app.serving.worker import get_worker
from app.settings import load_settings
from domain.events import Id
from domain.feedback import get_type_names
from domain.timestamps import to_datetime
from storage.repositories import merging, users

router = RoleRouter(role="api", prefix="/users", tags=["users"])
admin_router = RoleRouter(role="admin", prefix="/users", tags=["users"])

_MergeBody = Annotated[MergeBody, Body(examples=[{"from": "cookie-17"}])]


@router.post("/{user:path}/merge", operation_id="merge_users__user__merge_post")
def merge_visitor(request: Request, user: Id, body: _MergeBody) -> AffectedEventCount:
    """Move a visitor's history to the account `user`. If `from` is an account, return 409."""
    if body.visitor_id == user:
        raise InvalidOptionError("from", "expected another id than the account's own")
    database = get_worker(request).database
    purchase_types = () if request.scope["role"] == "admin" else get_type_names("purchase")
    with _translate_merge_conflicts():
        event_count = users.merge_visitor(database, user, body.visitor_id, purchase_types)
    return AffectedEventCount(events=event_count)


@admin_router.post("/{user:path}/unmerge")
def unmerge_visitor(request: Request, user: Id, body: _MergeBody) -> AffectedEventCount:
    """Restore to a visitor the events and attributes that a merge moved. It needs the admin key."""
    with _translate_merge_conflicts():
        event_count = users.unmerge_visitor(get_worker(request).database, user, body.visitor_id)
    return AffectedEventCount(events=event_count)


@admin_router.get("/{user:path}", operation_id="show_users__user__get")
def get_user_data(request: Request, user: Id) -> UserData:
    """Return all stored data about `user`. It needs the admin key."""
    if not (data := users.read_user_data(get_worker(request).database, user)):
        raise NotFoundError(f"no data is stored for user {user!r}")
    data["events"] = [*map(_format_event, data["events"])]
    data["shown"] = [
        {**served_list, "shown_at": to_datetime(served_list["shown_at"])}
        for served_list in data["shown"]
    ]
    return UserData(**data)


@admin_router.delete("/{user:path}", operation_id="erase_users__user__delete")
def erase_user(request: Request, user: Id) -> AffectedEventCount:
    """Erase `user` permanently: later imports skip their old events. It needs the admin key."""
    with _translate_merge_conflicts():
        event_count = erasure.erase_user(get_worker(request).database, load_settings().home, user)
    return AffectedEventCount(events=event_count)


def _format_event(event: dict[str, Any]) -> dict[str, Any]:
    """Drop the null fields of `event`, and convert its timestamp to a datetime."""
    return {
        name: to_datetime(value) if name == "timestamp" else value
        for name, value in event.items()
        if value is not None
    }


@contextmanager
def _translate_merge_conflicts() -> Iterator[None]:
    try:
        yield
    except merging.MergeConflictError as error:
        raise ConflictError(str(error)) from None
