"""Linear models of training time, in seconds on the two cores of docs/benchmarks.md."""

from typing import NamedTuple


class FitCost(NamedTuple):
    """The seconds that one fit, or one epoch, takes for each unit of a data set's size."""

    fixed: float = 0
    per_million_events: float = 0
    per_million_items: float = 0
    per_million_histories: float = 0
    per_billion_pairs: float = 0  # Pairs of events within a history.
