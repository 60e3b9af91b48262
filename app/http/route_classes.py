"""The router that declares a role, and routes that bypass FastAPI's per-request overhead.

That overhead, mostly dependency injection, costs as much as a cache hit.
"""

from collections.abc import Callable, Coroutine
from typing import Any, Literal, get_type_hints

import orjson
from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from app.auth.keys import Role
from app.errors import InvalidOptionError

type RequiredRole = Role | Literal["public"]


class RoleRouter(APIRouter):
    """A router whose routes require `role`. The admin key also grants the role "api"."""

    def __init__(self, *, role: RequiredRole, **options: Any) -> None:
        super().__init__(**options)
        self.role = role


class RawRequestRoute(APIRoute):
    """A route whose endpoint takes only the request, and parses its own parameters."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.app = self._call_endpoint

    async def _call_endpoint(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = await self.endpoint(Request(scope, receive, send))
        await response(scope, receive, send)


class BodyRoute(APIRoute):
    """A route whose endpoint takes the request and a `body`. FastAPI reports an invalid body."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        default_handler = super().get_route_handler()
        model = get_type_hints(self.endpoint)["body"]

        async def handle_request(request: Request) -> Response:
            if request.headers.get("content-type") != "application/json":
                return await default_handler(request)
            try:
                body = model.model_validate(orjson.loads(await request.body()))
            except ValueError, ClientDisconnect:
                return await default_handler(request)
            response: Response = await self.endpoint(request, body)
            return response

        return handle_request


def reject_unused_query(route: APIRoute) -> None:
    """Make `route` reject a query that FastAPI would ignore, as in `POST /recommend?k=5`."""
    if route.methods == {"GET"} or route.dependant.query_params:
        return
    route_app = route.app

    async def call_without_query(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["query_string"]:
            raise InvalidOptionError("query", "this route takes no query parameters")
        await route_app(scope, receive, send)

    route.app = call_without_query
