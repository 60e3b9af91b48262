"""Authentication and authorisation. It is plain ASGI middleware, because every request uses it."""

import re
from collections.abc import Sequence
from typing import cast

from fastapi import Response
from starlette.routing import BaseRoute, Match, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from app.auth.keys import Keyring, Role
from app.auth.loopback import is_loopback
from app.http.problems import build_problem_response
from app.http.route_classes import RequiredRole, RoleRouter

_FORWARDING_HEADER = re.compile(rb"x-forwarded-.*|forwarded|via|.*-ip")
_HOST_AND_PORT = re.compile(r"\[([^\]]*)\](?::\d+)?|([^:]*)(?::\d+)?")


class AuthMiddleware:
    """Sets `scope["role"]`, and enforces the role that `routers` declare for each of `routes`.

    A route that belongs to none of `routers` is denied to every caller. With `trust_local`, a
    caller on this machine needs no API key.

    An anonymous caller is checked here, before routing. Routes that the API key does not grant
    are wrapped in a second check, so an authenticated request is matched to its route only once.
    """

    def __init__(
        self,
        app: ASGIApp,
        keyring: Keyring,
        routes: Sequence[BaseRoute],
        routers: Sequence[RoleRouter],
        *,
        trust_local: bool,
    ) -> None:
        self._app = app
        self._keyring = keyring
        self._trust_local = trust_local
        declared_roles = {id(route): router.role for router in routers for route in router.routes}
        self._route_roles = [(route, declared_roles.get(id(route))) for route in routes]
        for route, required_role in self._route_roles:
            if required_role not in ("public", "api"):
                _restrict_route(cast(Route, route), required_role)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = dict(scope["headers"])
        scheme, _, credentials = headers.get(b"authorization", b"").partition(b" ")
        bearer_token = credentials.strip() if scheme.lower() == b"bearer" else b""
        scope["role"] = self._keyring.get_role(headers.get(b"x-api-key", b""), bearer_token)
        if scope["role"] or (self._trust_local and is_local_request(scope, headers)):
            return await self._app(scope, receive, send)
        required_role = self._find_required_role(scope)
        if required_role == "public":
            return await self._app(scope, receive, send)
        return await _build_denial(required_role, role=None)(scope, receive, send)

    def _find_required_role(self, scope: Scope) -> RequiredRole | None:
        """Return the role of the route that the router would select, or "api" if there is none."""
        best_match = Match.NONE
        required_role: RequiredRole | None = "api"
        for route, route_role in self._route_roles:
            match, _ = route.matches(scope)
            if match.value > best_match.value:
                best_match = match
                required_role = route_role
        return required_role


def is_local_request(scope: Scope, headers: dict[bytes, bytes]) -> bool:
    """Return whether the caller is on this machine, and is neither a proxy nor another site's page.

    Both of those also connect from a loopback address, so `headers` are checked too.
    """
    host = headers.get(b"host", b"").decode("latin-1")
    origin = headers.get(b"origin", b"").decode("latin-1")
    match = _HOST_AND_PORT.fullmatch(host)
    hostname = (match[1] or match[2] or "") if match else ""
    return (
        is_loopback(scope["client"][0])
        and is_loopback(hostname)
        and origin in ("", f"http://{host}")
        and not any(map(_FORWARDING_HEADER.fullmatch, headers))
    )


def _restrict_route(route: Route, required_role: RequiredRole | None) -> None:
    """Make `route` deny the callers without `required_role`, or all callers if it is None."""
    route_app = route.app

    async def call_if_authorised(scope: Scope, receive: Receive, send: Send) -> None:
        is_authorised = required_role is not None and scope["role"] == required_role
        app = route_app if is_authorised else _build_denial(required_role, scope["role"])
        await app(scope, receive, send)

    route.app = call_if_authorised


def _build_denial(required_role: RequiredRole | None, role: Role | None) -> Response:
    if required_role is None:
        return build_problem_response(403, "this route declares no role, so access is denied")
    if role:
        return build_problem_response(403, "this route needs the admin key")
    key_name = "admin" if required_role == "admin" else "API"
    detail = f"send the {key_name} key as `Authorization: Bearer KEY` or `X-API-Key: KEY`"
    return build_problem_response(401, detail, {"WWW-Authenticate": "Bearer"})
