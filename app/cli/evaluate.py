"""`nextpick evaluate`."""

import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from app.cli.import_files import import_and_report
from app.cli.options import (
    MODEL_HELP,
    BudgetOption,
    DatesOption,
    DecimalOption,
    EncodingOption,
    ItemsOption,
    JsonOption,
    MapOption,
    PresetOption,
    SeedOption,
    SetOption,
    SheetOption,
    UsersOption,
    parse_model_settings,
)
from app.cli.train_output import format_signal_decisions

if TYPE_CHECKING:
    from models.registry import Task
    from models.training_spec import TrainingSpec
    from storage.database import Database

_NONCHRONOLOGICAL_SPLIT_WARNING = (
    "Most test events precede the last training event, but auto uses timestamps to predict later "
    "events. To evaluate a split that is not chronological, add --map timestamp="
)


def evaluate_models(
    task: Annotated[
        Literal["recommend", "session", "rank", "predict"],
        typer.Option(help="The evaluation protocol."),
    ],
    train_path: Annotated[Path | None, typer.Option("--train", help="The training events.")] = None,
    test_path: Annotated[Path | None, typer.Option("--test", help="The test events.")] = None,
    data_path: Annotated[Path | None, typer.Option("--data", help="Events to split 80/20.")] = None,
    negatives_path: Annotated[
        Path | None,
        typer.Option(
            "--negatives", help="For rank: each user's negatives. Default: 99 random items."
        ),
    ] = None,
    items_path: ItemsOption = None,
    users_path: UsersOption = None,
    model_names: Annotated[
        list[str] | None,
        typer.Option("--model", help=f"{MODEL_HELP} Repeat it to compare models. Default: auto."),
    ] = None,
    preset: PresetOption = None,
    setting_pairs: SetOption = None,
    budget: BudgetOption = None,
    k: Annotated[int, typer.Option(min=1, max=1000, help="The length of each list.")] = 20,
    seen: Annotated[
        Literal["auto", "exclude", "include"],
        typer.Option(help="For recommend and session: whether lists include seen items."),
    ] = "auto",
    seed: SeedOption = 0,
    column_pairs: MapOption = None,
    date_order: DatesOption = None,
    decimal: DecimalOption = None,
    encoding: EncodingOption = "utf-8-sig",
    sheets: SheetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Train and evaluate models on a fixed split. Nothing is stored."""
    from app.cli.progress import TrainingProgress
    from app.device import select_device
    from app.settings import load_settings
    from models.registry import MODELS
    from models.training_spec import plan_model_training
    from storage.importing.options import ImportOptions
    from training.evaluate import evaluate_split, load_given_split, split_event_file
    from training.fitting import Fitter

    def import_events(database: Database, path: Path) -> None:
        is_negatives_file = path == negatives_path
        import_and_report(
            database,
            [path],
            ImportOptions(encoding=encoding, sheets=sheets or (), decimal=decimal),
            items_path=None if is_negatives_file else items_path,
            users_path=None if is_negatives_file else users_path,
            column_pairs=column_pairs,
            date_order=date_order,
        )

    device = select_device(load_settings().device)
    model_settings = parse_model_settings(setting_pairs, budget)
    specs_by_model = plan_model_training(model_names or ["auto"], preset, model_settings)
    for model_name, specs in specs_by_model.items():
        if task not in specs and not (task == "rank" and "recommend" in specs):
            message = f"{model_name} does not serve the {task} task"
            raise typer.BadParameter(message, param_hint="--model")
    if seen != "auto" and task not in ("recommend", "session"):
        raise typer.BadParameter("requires --task recommend or session", param_hint="--seen")
    if negatives_path and (task != "rank" or data_path):
        raise typer.BadParameter("requires --task rank and --test", param_hint="--negatives")
    if train_path and test_path and not data_path:
        split = load_given_split(
            task, train_path, test_path, import_events, seed, negatives_path, seen
        )
    elif data_path and not (train_path or test_path):
        split = split_event_file(task, data_path, import_events, seed, seen)
    else:
        raise typer.BadParameter("give either --train and --test, or --data")
    uses_event_order = any(
        MODELS[specs[serving_task].get_model_name(serving_task)].uses_event_order
        for specs in specs_by_model.values()
        for serving_task in split.select_serving_tasks(specs)
    )
    if uses_event_order and split.is_out_of_time:
        print(_NONCHRONOLOGICAL_SPLIT_WARNING, file=sys.stderr)

    def evaluate_model(specs: Mapping[Task, TrainingSpec]) -> dict[str, float]:
        tasks = split.select_serving_tasks(specs)
        with TrainingProgress() as progress:
            callback = progress.create_callback([specs[name].format_label(name) for name in tasks])
            fitters = [Fitter(name, specs[name], device, seed, callback) for name in tasks]
            metrics, holdout = evaluate_split(fitters, split, k)
        for line in format_signal_decisions(holdout.selected_settings if holdout else {}):
            print(line, file=sys.stderr)
        return metrics

    results = {model_name: evaluate_model(specs) for model_name, specs in specs_by_model.items()}
    print(_format_results(results, as_json=as_json))


def _format_results(results: dict[str, dict[str, float]], *, as_json: bool) -> str:
    """Return one model's metrics, or a column (in JSON, an object) for each of several models."""
    first_metrics, *other_metrics = results.values()
    if not other_metrics:
        lines = (f"{name:<15} {round(value, 4)}" for name, value in first_metrics.items())
        return json.dumps(first_metrics) if as_json else "\n".join(lines)
    # The peak is that of the process, so it would include the models that ran earlier.
    names = [name for name in first_metrics if name != "peak_memory_mb"]
    columns = {model: {name: metrics[name] for name in names} for model, metrics in results.items()}
    if as_json:
        return json.dumps(columns)
    rows = [[name, *(str(round(column[name], 4)) for column in columns.values())] for name in names]
    table = [["model", *columns], *rows]
    return "\n".join(" ".join(f"{cell:<15}" for cell in row).rstrip() for row in table)
