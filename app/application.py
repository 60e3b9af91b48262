"""The application factory that each worker calls. It combines the API and the dashboard."""

from functools import cached_property

from fastapi import FastAPI
from starlette.datastructures import State
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from app.auth.keys import Keyring
from app.http.api import create_api
from app.http.body_limit_middleware import DASHBOARD_PATH
from app.http.route_classes import RoleRouter
from app.serving.worker import Worker
from app.settings import load_settings


def create_app(*, trust_local: bool = False) -> FastAPI:
    """Build the service. With `trust_local`, callers on this machine need no API key."""
    settings = load_settings()
    state = State({"worker": Worker(settings), "keys": Keyring(settings)})
    dashboard = _LazyDashboard(state)
    router = RoleRouter(role="public")  # the dashboard has its own sign-in
    router.routes += [Route(path, dashboard) for path in ("/", DASHBOARD_PATH + "{page:path}")]
    return create_api(state, [router], trust_local=trust_local, access_log=settings.access_log)


def create_keyless_app() -> FastAPI:
    return create_app(trust_local=True)


class _LazyDashboard:
    """Imports the dashboard at its first request: its templates and charts are slow to load."""

    def __init__(self, state: State) -> None:
        self._state = state

    @cached_property
    def _app(self) -> ASGIApp:
        from app.dashboard.site import create_dashboard

        return create_dashboard(self._state)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)
