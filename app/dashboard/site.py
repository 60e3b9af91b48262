"""Builds the dashboard's ASGI application. Its pages require sign-in, and its errors are HTML."""

from pathlib import Path

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.datastructures import State
from starlette.exceptions import HTTPException
from starlette.staticfiles import StaticFiles

from app.dashboard import experiments, models, overview, playground, scenarios, search, sign_in
from app.dashboard.pages import HANDLED_ERRORS, describe_error, redirect_to, render_page
from app.dashboard.stats_cache import StatsCache


def create_dashboard(state: State) -> FastAPI:
    """Return the application, which shares `state` with the HTTP API."""
    app = FastAPI(openapi_url=None, dependencies=[Depends(sign_in.reject_cross_site_request)])
    app.state = state
    app.state.stats_cache = StatsCache()
    app.mount("/dashboard/static", StaticFiles(directory=Path(__file__).with_name("static")))
    app.include_router(sign_in.router)
    app.get("/dashboard")(lambda: redirect_to("/"))
    for module in (overview, playground, search, models, scenarios, experiments):
        app.include_router(module.router, dependencies=[Depends(sign_in.require_admin)])
    for error_class in (*HANDLED_ERRORS, HTTPException, RequestValidationError):
        app.add_exception_handler(error_class, _render_error_page)
    app.add_exception_handler(sign_in.SignedOutError, sign_in.render_sign_in_page)
    return app


def _render_error_page(request: Request, error: Exception) -> Response:
    status_code, message = describe_error(error)
    return render_page(request, "error", status_code, error=message)
