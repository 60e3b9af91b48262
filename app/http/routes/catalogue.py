"""The routes that write items and users."""

from collections.abc import Callable, Sequence
from typing import Annotated

from fastapi import Body, HTTPException, Request

from app.http.route_classes import RoleRouter
from app.http.schemas import ItemChanges, UserChanges, WriteResult
from app.serving.worker import get_worker
from domain.attributes import AttributeLimitError
from storage.database import Database
from storage.repositories import catalogue

router = RoleRouter(role="api", tags=["catalogue"])

_EXAMPLE_ITEM = {
    "item_id": "hojicha",
    "available": True,
    "attributes": {"category": "Tea", "price": 7.5},
}
_EXAMPLE_USER = {"user_id": "new-reader", "attributes": {"newsletter": "coffee", "age": 34}}


@router.put("/items")
async def put_items(
    request: Request, body: Annotated[ItemChanges, Body(examples=[{"items": [_EXAMPLE_ITEM]}])]
) -> WriteResult:
    """Add or update items atomically. Every later response reflects the changes."""
    changes = [item.model_dump(exclude_unset=True) for item in body.items]
    return await _store_changes(request, catalogue.upsert_items, changes)


@router.put("/users")
async def put_users(
    request: Request, body: Annotated[UserChanges, Body(examples=[{"users": [_EXAMPLE_USER]}])]
) -> WriteResult:
    """Add or update users' attributes atomically. Their later lists reflect the changes."""
    changes = [user.model_dump() for user in body.users]
    return await _store_changes(request, catalogue.upsert_users, changes)


async def _store_changes(
    request: Request,
    write: Callable[[Database, Sequence[catalogue.Change]], int],
    changes: Sequence[catalogue.Change],
) -> WriteResult:
    try:
        stored_count = await get_worker(request).writer.store_catalogue_changes(write, changes)
    except AttributeLimitError as error:
        raise HTTPException(422, str(error)) from None
    return WriteResult(stored=stored_count, duplicates=len(changes) - stored_count)
