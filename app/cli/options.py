"""The options and helpers that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

if TYPE_CHECKING:
    from storage.database import Database
    from storage.model_store.store import ModelStore

MODEL_HELP = (
    "auto, dccf, deep-ngcf, clsr-gnn, a-coupledcf or twd-gnn; "
    "blend or bayes-mf, which auto uses; or a baseline: popular, bpr, lightgcn or item-knn."
)
PresetOption = Annotated[
    Literal["paper"] | None, typer.Option("--preset", help="Use the paper's hyperparameters.")
]
SetOption = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="A model setting.")
]
BudgetOption = Annotated[
    float | None,
    typer.Option(
        "--budget",
        metavar="SECONDS",
        help="The time budget of auto per task. Default: based on the log's size.",
    ),
]
SeedOption = Annotated[int, typer.Option("--seed", min=0, max=2**32, help="The random seed.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as one line of JSON.")]
MapOption = Annotated[
    list[str] | None,
    typer.Option(
        "--map", metavar="FIELD=COLUMN", help="Read FIELD from COLUMN. FIELD= ignores the field."
    ),
]
ItemsOption = Annotated[
    Path | None, typer.Option("--items", help="A file of items and their attributes.")
]
UsersOption = Annotated[
    Path | None, typer.Option("--users", help="A file of users and their attributes.")
]
DatesOption = Annotated[
    Literal["day-first", "month-first"] | None,
    typer.Option("--dates", help="How to parse dates such as 01/02/2025, if they are ambiguous."),
]
DecimalOption = Annotated[
    Literal["point", "comma"] | None,
    typer.Option(
        "--decimal", help="The decimal separator, if numbers such as 1,234 are ambiguous."
    ),
]
EncodingOption = Annotated[
    str, typer.Option("--encoding", help="The text encoding, such as cp1252.")
]
SheetOption = Annotated[
    list[str] | None,
    typer.Option(
        "--sheet", help="A workbook's sheet. Default: all that have the required columns."
    ),
]
VersionOption = Annotated[
    str | None, typer.Option("--version", help="A model version. Default: the active one.")
]


def parse_pairs(option_name: str, pairs: list[str] | None) -> dict[str, str]:
    """Parse the NAME=VALUE `pairs` of a repeated option. `option_name` appears in errors."""
    values: dict[str, str] = {}
    for pair in pairs or []:
        name, separator, value = pair.partition("=")
        if not separator:
            raise typer.BadParameter(f"expected NAME=VALUE, not {pair!r}", param_hint=option_name)
        if values.setdefault(name, value) != value:
            message = f"{name} has two values, {values[name]!r} and {value!r}"
            raise typer.BadParameter(message, param_hint=option_name)
    return values


def validate_id(option_name: str, value: str) -> str:
    from domain.events import check_id

    try:
        return check_id(value)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=option_name) from None


def parse_model_settings(
    setting_pairs: list[str] | None, budget: float | None
) -> dict[str, object]:
    """Merge the values of --set and --budget."""
    settings = parse_pairs("--set", setting_pairs)
    if budget is not None and "budget" in settings:
        raise typer.BadParameter("give --budget or --set budget, not both", param_hint="--budget")
    return {**settings, **({} if budget is None else {"budget": budget})}


def open_configured_database() -> Database:
    """Open and migrate the database, and repeat the erasures that a restored backup lacks."""
    from app.admin.erasure import replay_erasures
    from app.settings import load_settings
    from storage.database import open_database

    settings = load_settings()
    database = open_database(settings.database)
    replay_erasures(database, settings.home)
    return database


def open_model_store() -> ModelStore:
    from app.settings import load_settings
    from storage.model_store.store import ModelStore

    return ModelStore(load_settings().models)
