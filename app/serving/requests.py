"""A validated list request, and the resolution of its options against scenarios and defaults."""

import math
import time
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

from app.errors import InvalidOptionError
from app.serving.options import DEFAULT_OPTIONS, MAX_RESPONSE_BYTES
from engine.catalogue.catalogue import Catalogue
from engine.queries import QueryKind
from engine.rules.filter_parser import Now, parse_filter
from engine.rules.rules import (
    Rules,
    collect_attribute_names,
    parse_boost,
    parse_diversity_cap,
    uses_variable,
)

_TIME_RESOLUTION_SECONDS = 10  # makes lists with time-dependent rules cacheable
_MAX_NAMES_IN_ERROR = 50
_RULE_OPTIONS = ("filter", "boost", "diversify")

Options = Mapping[str, Any]


class ListRequest(NamedTuple):
    """A request for one list, after validation."""

    kind: QueryKind | Literal["explain"]
    options: Options = MappingProxyType({})  # only those that the caller set
    user_id: str | None = None  # the user whose history personalises the list
    session_id: str | None = None
    item_ids: Sequence[str] = ()
    viewer_id: str | None = None  # the user who sees the list, for experiments and the log
    max_bytes: int = MAX_RESPONSE_BYTES  # this list's share of the response size limit


class ResolvedOptions(NamedTuple):
    options: Options  # a value for every option
    rules: Rules
    now: float  # zero, unless a rule depends on the current time


def resolve_options(
    explicit_options: Options,
    scenarios: Mapping[str, Options],
    catalogue: Catalogue,
    arm_options: Options = MappingProxyType({}),
) -> ResolvedOptions:
    """Merge the defaults, `arm_options`, the scenario and `explicit_options`.

    A later source overrides an earlier one, except that their rules accumulate.
    """
    scenario_options: Options = {}
    if name := explicit_options.get("scenario"):
        if name not in scenarios:
            message = f"there is no {name!r}; {_format_valid_names(scenarios)}"
            raise InvalidOptionError("scenario", message)
        scenario_options = scenarios[name]
    options = {**DEFAULT_OPTIONS, **arm_options, **scenario_options, **explicit_options}
    if "," in "".join(options["exclude"]):
        options["exclude"] = _split_item_ids(options["exclude"], catalogue)
    if not (scenario_options or arm_options) and explicit_options.keys().isdisjoint(_RULE_OPTIONS):
        return ResolvedOptions(options, Rules(new_share=options["new_share"]), now=0.0)
    _require_attributes(explicit_options, catalogue)
    sources = (scenario_options, arm_options, explicit_options)
    rules = _parse_rules(sources, options["new_share"])
    now = 0.0
    if uses_variable(rules, Now):
        now = math.ceil(time.time() / _TIME_RESOLUTION_SECONDS) * _TIME_RESOLUTION_SECONDS
    return ResolvedOptions(options, rules, now)


def _split_item_ids(values: Sequence[str], catalogue: Catalogue) -> list[str]:
    """Split each of `values` at commas (`exclude=a,b`), unless it is an id in `catalogue`."""
    return [
        item_id
        for value in values
        for item_id in ([value] if value in catalogue.row_by_item_id else value.split(","))
    ]


def _require_attributes(options: Options, catalogue: Catalogue) -> None:
    """Raise InvalidOptionError if a rule in `options` uses an attribute unknown to `catalogue`."""
    for field in options.keys() & _RULE_OPTIONS:
        rules = _parse_rules([{field: options[field]}])
        for name in sorted(collect_attribute_names(rules)):
            if not catalogue.has_attribute(name):
                message = f"no item has {name!r}; {_format_valid_names(catalogue.attribute_names)}"
                raise InvalidOptionError(field, message)


def _parse_rules(sources: Sequence[Options], new_share: float = 0.0) -> Rules:
    def collect_values(name: str) -> list[str]:
        return [value for source in sources for value in source.get(name, ())]

    return Rules(
        filters=tuple(parse_filter(source["filter"]) for source in sources if source.get("filter")),
        boosts=tuple(map(parse_boost, collect_values("boost"))),
        diversity_caps=tuple(map(parse_diversity_cap, collect_values("diversify"))),
        blocked_item_ids=tuple(collect_values("blocked")),
        pinned_item_ids=tuple(collect_values("pinned")),
        new_share=new_share,
    )


def _format_valid_names(names: Iterable[str]) -> str:
    return f"the names are: {', '.join(sorted(names)[:_MAX_NAMES_IN_ERROR]) or 'none yet'}"
