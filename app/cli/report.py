"""`nextpick report`."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from app.cli.import_files import import_and_report
from app.cli.options import (
    BudgetOption,
    DatesOption,
    DecimalOption,
    EncodingOption,
    ItemsOption,
    JsonOption,
    MapOption,
    SeedOption,
    SheetOption,
    UsersOption,
    parse_model_settings,
)

if TYPE_CHECKING:
    from storage.database import Database


def write_report(
    files: Annotated[list[Path], typer.Argument(help="Event files, as for import.")],
    output_path: Annotated[
        Path, typer.Option("--out", dir_okay=False, writable=True, help="The HTML file to write.")
    ] = Path("report.html"),
    items_path: ItemsOption = None,
    users_path: UsersOption = None,
    budget: BudgetOption = None,
    seed: SeedOption = 0,
    column_pairs: MapOption = None,
    date_order: DatesOption = None,
    decimal: DecimalOption = None,
    encoding: EncodingOption = "utf-8-sig",
    sheets: SheetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Backtest Nextpick against bestsellers, and write an HTML report. Nothing is stored."""
    from app.cli.progress import TrainingProgress
    from app.device import select_device
    from app.report.page import render_report
    from app.report.summary import build_json_summary, format_headline, format_summary
    from app.settings import load_settings
    from models.training_spec import plan_training
    from storage.importing.options import ImportOptions
    from storage.repositories.catalogue import read_all_items
    from training.backtest import run_backtest
    from training.evaluate import open_temporary_database
    from training.loading import load_dataset

    _validate_output_path(output_path, [*files, *filter(None, (items_path, users_path))])
    device = select_device(load_settings().device)
    model_settings = parse_model_settings(None, budget)
    spec = plan_training("auto", None, model_settings, active_specs={})["recommend"]
    options = ImportOptions(encoding=encoding, sheets=sheets or (), decimal=decimal)
    import_counts: dict[str, int] = {}

    def import_events(database: Database, _: Path) -> None:
        counts_by_kind = import_and_report(
            database,
            files,
            options,
            items_path=items_path,
            users_path=users_path,
            column_pairs=column_pairs,
            date_order=date_order,
        )
        import_counts.update(counts_by_kind.get("events", {}))  # part of an export may have none

    with open_temporary_database(files[0], import_events) as database:
        dataset = load_dataset(database)
        items = read_all_items(database)
    with TrainingProgress() as progress:
        backtest = run_backtest(dataset, spec, device, seed, progress.create_callback([]))
    html = render_report(backtest, dataset, items, [path.name for path in files], import_counts)
    output_path.write_text(html, encoding="utf-8", errors="replace")  # file names may not be UTF-8
    if as_json:
        print(json.dumps(build_json_summary(backtest, import_counts)))
    else:
        print(format_headline(backtest))
        print(format_summary(backtest))
        print(f"The full report is in {output_path}")


def _validate_output_path(output_path: Path, input_paths: list[Path]) -> None:
    """Reject an unusable `output_path` before training, which can take minutes."""
    if output_path.exists():
        if any(path.exists() and output_path.samefile(path) for path in input_paths):
            raise typer.BadParameter(f"{output_path} is an input file", param_hint="--out")
    elif not (output_path.parent.is_dir() and os.access(output_path.parent, os.W_OK)):
        message = f"{output_path.parent} is not a writable directory"
        raise typer.BadParameter(message, param_hint="--out")
