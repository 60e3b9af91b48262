"""`nextpick status`."""

import json
from functools import partial

import typer

from app.cli.options import JsonOption


def print_status(as_json: JsonOption = False) -> None:
    """Check each dependency, the model and the event flow. A problem gives exit status 1."""
    from app.admin.erasure import replay_erasures
    from app.monitoring.health import run_health_checks
    from app.settings import load_settings

    settings = load_settings()
    results = list(
        run_health_checks(settings, on_open=partial(replay_erasures, home=settings.home))
    )
    is_healthy = all(result.level != "problem" for result in results)
    if as_json:
        print(json.dumps({"ok": is_healthy, "checks": [result._asdict() for result in results]}))
    else:
        for result in results:
            print(f"{result.level:<8} {result.subject:<12} {result.detail}")
    raise typer.Exit(0 if is_healthy else 1)
