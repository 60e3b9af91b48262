"""`nextpick serve`, and `nextpick run`, which imports and trains first."""

import os
import signal
import socket
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from app.auth.loopback import is_loopback
from app.cli.import_files import build_import_options, format_import_counts, import_and_report
from app.cli.options import (
    DatesOption,
    DecimalOption,
    EncodingOption,
    ItemsOption,
    MapOption,
    SheetOption,
    UsersOption,
    open_configured_database,
    open_model_store,
)
from app.cli.train import train_in_process

if TYPE_CHECKING:
    from app.demo import DemoFiles

_HostOption = Annotated[str, typer.Option("--host", help="The address to listen on.")]
_PortOption = Annotated[
    int, typer.Option("--port", min=1, max=65535, help="The port to listen on.")
]
_WorkersOption = Annotated[
    int, typer.Option("--workers", min=1, max=256, help="The number of serving processes.")
]


def serve_api(
    host: _HostOption = "127.0.0.1",
    port: _PortOption = 8000,
    worker_count: _WorkersOption = 1,
    no_key: Annotated[
        bool, typer.Option("--no-key", help="Accept loopback clients without the API key.")
    ] = False,
    no_jobs: Annotated[
        bool, typer.Option("--no-jobs", help="Leave training jobs to `nextpick worker`.")
    ] = False,
) -> None:
    """Serve the HTTP API and the dashboard, and run training jobs in a child process."""
    _run_service(host, port, worker_count, no_key=no_key, no_jobs=no_jobs, sign_in_link=False)


def _run_service(
    host: str, port: int, worker_count: int, *, no_key: bool, no_jobs: bool, sign_in_link: bool
) -> None:
    from app.auth.keys import serve_keys
    from app.cli.startup_message import print_startup_message
    from app.device import select_device
    from app.http.supervisor import run_workers
    from app.jobs.runner import run_jobs_in_background
    from app.monitoring.logs import start_logging
    from app.monitoring.runtime_directory import create_runtime_directory
    from app.settings import load_settings

    if no_key and not is_loopback(host):
        raise typer.BadParameter(f"requires a loopback --host, not {host}", param_hint="--no-key")
    _require_free_port(host, port)
    # An error that would stop every worker is raised here, so that it is reported once.
    settings = load_settings()
    select_device(settings.device)
    open_model_store()
    with serve_keys(settings):
        database = open_configured_database()
        start_logging(settings)
        print_startup_message(
            settings, database, host, port, no_key=no_key, sign_in_link=sign_in_link
        )
        # uvicorn re-raises the signal after draining. SystemExit then also stops a running job.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        job_runner = nullcontext() if no_jobs else run_jobs_in_background(settings, database)
        with create_runtime_directory(), job_runner:
            if not run_workers(host, port, worker_count, no_key=no_key):
                raise typer.Exit(1)


def import_train_and_serve(
    files: Annotated[list[Path] | None, typer.Argument(help="Event files to import.")] = None,
    host: _HostOption = "127.0.0.1",
    port: _PortOption = 8000,
    worker_count: _WorkersOption = 1,
    items_path: ItemsOption = None,
    users_path: UsersOption = None,
    column_pairs: MapOption = None,
    date_order: DatesOption = None,
    decimal: DecimalOption = None,
    encoding: EncodingOption = "utf-8-sig",
    sheets: SheetOption = None,
) -> None:
    """Import, train if there is new data, and serve. With no data, serve a demo shop."""
    from app.jobs.request import TrainRequest
    from storage.repositories.versions import has_new_events
    from training.fit.errors import InvalidTrainingRequestError

    _require_free_port(host, port)  # before training, which can take minutes
    has_data = files or items_path or users_path or _has_stored_events()
    if not has_data and (demo_files := _switch_to_demo()):
        files = [demo_files.events]
        items_path = demo_files.items
        users_path = demo_files.users
    database = open_configured_database()
    counts_by_kind = {}
    if files or items_path or users_path:
        counts_by_kind = import_and_report(
            database,
            files or [],
            build_import_options(encoding, sheets, decimal),
            items_path=items_path,
            users_path=users_path,
            column_pairs=column_pairs,
            date_order=date_order,
        )
        print(format_import_counts(counts_by_kind))
    if any(counts["stored"] for counts in counts_by_kind.values()) or has_new_events(database):
        try:
            train_in_process(TrainRequest())
        except InvalidTrainingRequestError as error:  # the service can still collect events
            print(f"Not trained: {error}", file=sys.stderr)
    is_local = is_loopback(host)
    _run_service(host, port, worker_count, no_key=is_local, no_jobs=False, sign_in_link=is_local)


def _has_stored_events() -> bool:
    from app.settings import load_settings
    from storage.database import create_database_client
    from storage.database.schema import state
    from storage.repositories.histories import get_log_position

    database = create_database_client(load_settings().database)
    if not database.has_table(state):
        return False
    event_count, _ = get_log_position(database)
    return event_count > 0


def _switch_to_demo() -> DemoFiles | None:
    """Set the environment to the demo's home, and return its files unless they are imported."""
    from app.auth.keys import DEMO_DIRECTORY
    from app.demo import write_demo_files
    from app.settings import load_settings

    home = load_settings().home / DEMO_DIRECTORY
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    os.environ["NEXTPICK_HOME"] = str(home)
    for name in ("DATABASE_URL", "REDIS_URL", "MODEL_STORE"):
        os.environ.pop(f"NEXTPICK_{name}", None)
    print("There is no data yet, so this is a made-up shop.")
    print(f"Other commands reach it with NEXTPICK_HOME={home}")
    return None if _has_stored_events() else write_demo_files(home)


def _require_free_port(host: str, port: int) -> None:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except (OSError, TypeError) as error:  # TypeError: the host name cannot be encoded
        error_number = getattr(error, "errno", None) or 0
        cause = os.strerror(error_number) if error_number > 0 else "no such host"
        raise OSError(
            f"cannot listen on {host}:{port} ({cause}): try another --port or --host"
        ) from None
