"""`nextpick events`."""

import json
from typing import Annotated

import typer

from app.cli.options import JsonOption, open_configured_database, validate_id

cli = typer.Typer(help="Correct the event log.", no_args_is_help=True)

_MIN_UNIX_SECONDS = 300_000_000


@cli.command("delete")
def delete_events(
    since: Annotated[
        str | None, typer.Option(help="The inclusive start time. UTC by default.")
    ] = None,
    until: Annotated[str | None, typer.Option(help="The exclusive end time.")] = None,
    event_types: Annotated[
        list[str] | None, typer.Option("--type", help="An event type. Repeatable.")
    ] = None,
    user_ids: Annotated[
        list[str] | None, typer.Option("--user", help="A user id. Repeatable.")
    ] = None,
    session_ids: Annotated[
        list[str] | None, typer.Option("--session", help="A session id. Repeatable.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only count the events.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Delete the events that match every given condition, such as a crawler's."""
    from storage.repositories import event_deletion

    start = _parse_time_option("--since", since)
    end = _parse_time_option("--until", until)
    selection = event_deletion.EventSelection(
        start,
        end,
        _validate_ids("--type", event_types),
        _validate_ids("--user", user_ids),
        _validate_ids("--session", session_ids),
    )
    if not selection.build_conditions():
        raise typer.BadParameter("give --since, --until, --type, --user or --session")
    if start is not None and end is not None and start >= end:
        raise typer.BadParameter(f"{since} must be before --until", param_hint="--since")
    operation = event_deletion.count_events if dry_run else event_deletion.delete_events
    event_count = operation(open_configured_database(), selection)
    if as_json:
        print(json.dumps({"matched": event_count, "deleted": 0 if dry_run else event_count}))
    elif dry_run:
        print(f"{event_count:,} events would be deleted.")
    else:
        print(f"Deleted {event_count:,} events. The next training run updates the models.")


def _parse_time_option(option_name: str, text: str | None) -> int | None:
    from domain.timestamps import MICROSECONDS_PER_SECOND, parse_timestamp

    if text is None:
        return None
    try:
        timestamp = parse_timestamp(text, allow_ordinal=True)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=option_name) from None
    # Parsed as Unix time, "2025" is in 1970, so --since would match the whole log.
    if "-" not in text and timestamp < _MIN_UNIX_SECONDS * MICROSECONDS_PER_SECOND:
        raise typer.BadParameter("write a date like 2025-03-01", param_hint=option_name)
    return timestamp


def _validate_ids(option_name: str, values: list[str] | None) -> list[str]:
    return [validate_id(option_name, value) for value in values or []]
