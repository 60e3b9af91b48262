"""Assembles the FastAPI application from the routers, the middleware and the error handlers."""

import asyncio
import gc
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import cache, partial
from importlib.metadata import version

from fastapi import FastAPI
from fastapi.routing import APIRoute
from fastapi_offline import FastAPIOffline
from starlette.datastructures import State

from app.http.auth_middleware import AuthMiddleware
from app.http.body_limit_middleware import BodyLimitMiddleware
from app.http.logging_middleware import LoggingMiddleware
from app.http.openapi import build_openapi_document
from app.http.problems import register_error_handlers
from app.http.route_classes import RoleRouter, reject_unused_query
from app.http.routes import (
    admin,
    catalogue,
    events,
    experiments,
    imports,
    probes,
    rank,
    recommend,
    scenarios,
    users,
)
from app.serving.worker import Worker

# Routes are matched in this order, so the most frequent are first.
ROUTERS = (
    recommend.get_router,
    recommend.post_router,
    rank.router,
    events.router,
    catalogue.router,
    users.router,
    users.admin_router,
    admin.router,
    imports.router,
    scenarios.router,
    experiments.router,
    probes.router,
    probes.metrics_router,
)


def create_api(
    state: State, extra_routers: Sequence[RoleRouter], *, trust_local: bool, access_log: bool
) -> FastAPI:
    """Serve ROUTERS and `extra_routers`. `state` has the attributes `worker` and `keys`."""
    app = FastAPIOffline(
        title="Nextpick",
        summary="Recommendations from your event log. The examples use the demo shop's ids.",
        version=version("nextpick"),
        redoc_url=None,
        static_url="/docs/assets",
        lifespan=_manage_lifespan,
        telemetry={"tracing": False, "metrics": False, "logs": False},  # see LoggingMiddleware
    )
    app.state = state
    docs_router = RoleRouter(role="public")
    docs_router.routes += app.routes  # /docs, its assets and /openapi.json
    routers = (*ROUTERS, *extra_routers)
    for router in routers:
        app.router.routes += router.routes  # `include_router` would match each path twice
    api_routes = [route for route in app.routes if isinstance(route, APIRoute)]
    for route in api_routes:
        reject_unused_query(route)
    register_error_handlers(app)
    # The last middleware to be added is the outermost.
    app.add_middleware(BodyLimitMiddleware)
    app.add_middleware(
        AuthMiddleware, state.keys, app.routes, (docs_router, *routers), trust_local=trust_local
    )
    app.add_middleware(LoggingMiddleware, [route.path for route in api_routes], access_log)
    # Built at the first request for it, which shortens every worker's start.
    build_document = partial(build_openapi_document, app.openapi, routers)
    app.openapi = cache(build_document)  # type: ignore[method-assign]
    return app


@asynccontextmanager
async def _manage_lifespan(app: FastAPI) -> AsyncIterator[None]:
    worker: Worker = app.state.worker
    await worker.refresh_state()  # load the model before the first request
    gc.freeze()  # a full collection over PyTorch's objects would stall requests for 100 ms
    gc.set_threshold(20_000)  # one batch's rows would otherwise trigger several collections
    refresh_task = asyncio.create_task(worker.refresh_periodically())
    yield
    refresh_task.cancel()
    worker.served_list_logger.close()
