"""The page that saves and deletes scenarios."""

from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool

from app.admin import scenarios
from app.dashboard.pages import (
    HANDLED_ERRORS,
    Form,
    build_url,
    describe_error,
    redirect_to,
    render_page,
)
from app.serving.options import Scenario
from app.serving.worker import get_worker
from domain.events import Id
from storage.repositories.scenarios import load_scenarios

router = APIRouter(prefix="/dashboard/scenarios")

_LIST_FIELDS = ("boost", "diversify", "pinned", "blocked")  # the form has one value per line


class _NamedScenario(Scenario):
    name: Id


@router.get("")
def list_scenarios(request: Request, edit: str = "") -> Response:
    """Render the page, with the form filled in from the scenario named `edit`."""
    options = load_scenarios(get_worker(request).database).get(edit, {})
    fields = {
        name: "\n".join(value) if name in _LIST_FIELDS else value for name, value in options.items()
    }
    return _render_list_page(request, {"name": edit, **fields})


@router.post("")
async def save_scenario(request: Request, form: Form) -> Response:
    fields = {
        name: _split_lines(text) if name in _LIST_FIELDS else text for name, text in form.items()
    }
    try:
        name = _NamedScenario.model_validate(fields).name
        del fields["name"]
        await scenarios.save_scenario(get_worker(request), name, Scenario.model_validate(fields))
    except HANDLED_ERRORS as error:
        return await run_in_threadpool(
            _render_list_page, request, dict(form), *describe_error(error)
        )
    return redirect_to(build_url("scenarios"))


@router.post("/delete")
def delete_scenario(request: Request, name: Id) -> Response:
    scenarios.delete_scenario(get_worker(request).database, name)
    return redirect_to(build_url("scenarios"))


def _split_lines(text: str) -> list[str]:
    return [line.strip() for line in text.splitlines() if line.strip()]


def _render_list_page(
    request: Request, fields: dict[str, Any], status_code: int = 200, error: str | None = None
) -> Response:
    saved_scenarios = load_scenarios(get_worker(request).database)
    return render_page(
        request, "scenarios", status_code, scenarios=saved_scenarios, fields=fields, error=error
    )
