"""The options of every list route, and scenarios, which are options saved under a name."""

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field

from domain.events import Id, check_text
from domain.validation import StrictModel
from engine.cursors import decode_cursor
from engine.pipeline import SeenPolicy, SimilarityMode
from engine.rules.filter_parser import MAX_FILTER_LENGTH, parse_filter
from engine.rules.rules import parse_boost, parse_diversity_cap

MAX_K = 1000
MAX_RESPONSE_BYTES = 64 * 2**20
_MAX_RULES = 10


def _build_syntax_validator(parse: Callable[[str], object]) -> AfterValidator:
    """Return a validator that accepts the strings that `parse` accepts, and keeps them as text."""

    def validate_syntax(text: str) -> str:
        parse(check_text(text))
        return text

    return AfterValidator(validate_syntax)


def _wrap_string_in_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


_RuleText = Annotated[str, Field(max_length=MAX_FILTER_LENGTH)]
_Filter = Annotated[_RuleText, _build_syntax_validator(parse_filter)]
_Boost = Annotated[_RuleText, _build_syntax_validator(parse_boost)]
_DiversityCap = Annotated[_RuleText, _build_syntax_validator(parse_diversity_cap)]
_Cursor = Annotated[str, Field(max_length=10_000), _build_syntax_validator(decode_cursor)]


class _SavedOptions(StrictModel):
    k: int = Field(10, ge=1, le=MAX_K, description="The number of items.")
    seen: SeenPolicy = Field(
        "auto",
        description="The policy for items in the history. `auto` includes repeatable items. "
        "/popular and /similar exclude them only with `exclude` and a `user_id`.",
    )
    filter: _Filter | None = Field(
        None, description='A condition on attributes, such as `category in ["Tea"] and price < 20`.'
    )
    boost: Annotated[list[_Boost], BeforeValidator(_wrap_string_in_list)] = Field(
        default_factory=list,
        max_length=_MAX_RULES,
        description="`FILTER ^ FACTOR`: the rank of a matching item is divided by the factor.",
    )
    diversify: Annotated[list[_DiversityCap], BeforeValidator(_wrap_string_in_list)] = Field(
        default_factory=list,
        max_length=_MAX_RULES,
        description="`ATTRIBUTE:N`: at most N items on a page for each value.",
    )
    details: bool = Field(False, description="Include each item's attributes.")
    new_share: float = Field(
        0.1, ge=0, le=1, description="The fraction of positions reserved for cold-start items."
    )
    mode: SimilarityMode = Field(
        "alike", description="For /similar: similar items, or items bought together."
    )


class Scenario(_SavedOptions):
    pinned: list[Id] = Field([], max_length=100, description="Items ranked first, in this order.")
    blocked: list[Id] = Field([], max_length=10_000, description="Items that are never returned.")


def _describe_defaults(schema: dict[str, Any]) -> None:
    """Move the defaults in `schema` into the descriptions.

    /docs and generated clients send a declared default, which would override the scenario.
    """
    for name in _SavedOptions.model_fields:
        field = schema["properties"][name]
        if (default := field.pop("default", None)) is not None:
            field["description"] += f" Default: the scenario's, or `{str(default).lower()}`."


class ListOptions(_SavedOptions):
    model_config = ConfigDict(json_schema_extra=_describe_defaults)

    exclude: list[Id] = Field(
        default_factory=list, max_length=10_000, description="The ids of items to exclude."
    )
    cursor: _Cursor | None = Field(None, description="The `next_cursor` of the previous page.")
    scenario: Id | None = Field(None, description="The name of a saved set of options.")
    explain: bool = Field(False, description="Include an explanation for each item.")
    model_version: Id | None = Field(
        None, description="A version other than the active one. It requires the admin key."
    )

    def get_explicit_options(self) -> dict[str, Any]:
        """Return the options that the caller set, sorted by name for a stable cache key."""
        names = self.model_fields_set & _OPTION_NAMES
        return {name: value for name in sorted(names) if (value := getattr(self, name)) is not None}


_OPTION_NAMES = set(ListOptions.model_fields)
DEFAULT_OPTIONS = ListOptions().model_dump()
