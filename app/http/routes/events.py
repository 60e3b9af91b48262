"""The route that writes events."""

from typing import Annotated

from fastapi import Body, Request

from app.http.route_classes import RoleRouter
from app.http.schemas import EventsBody, WriteResult
from app.monitoring import metrics
from app.serving.worker import get_worker
from storage.repositories.events import append_events

router = RoleRouter(role="api", tags=["events"])

_EXAMPLE = {"events": [{"user_id": "customer-1", "item_id": "glass-teapot", "type": "purchase"}]}


@router.post("/events")
async def record_events(
    request: Request, body: Annotated[EventsBody, Body(examples=[_EXAMPLE])]
) -> WriteResult:
    """Store a batch of events atomically. Every later list reflects them."""
    stored_count = await get_worker(request).writer.store_events(append_events, body.events)
    duplicate_count = len(body.events) - stored_count
    metrics.events_received["stored"].inc(stored_count)
    metrics.events_received["duplicate"].inc(duplicate_count)
    return WriteResult(stored=stored_count, duplicates=duplicate_count)
