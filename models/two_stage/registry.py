"""The registries of the two-stage model's signals and candidate sources, by name."""

from collections.abc import Collection

from models.two_stage.retrieval import CandidateSource, ItemToItemSource, PopularitySource
from models.two_stage.signals.base import Signal, Tier
from models.two_stage.signals.context import DataProfile
from models.two_stage.signals.cooccurrence import RandomWalkKNN, Transitions, UserKNN
from models.two_stage.signals.embeddings import LongTailSVD, TruncatedSVD
from models.two_stage.signals.item_stats import ItemStats
from models.two_stage.signals.papers import CLSRGNNSignal, DCCFSignal, DeepNGCFSignal
from models.two_stage.signals.repurchase import Repurchase
from models.two_stage.signals.sparse_ease import SparseEASE

# Within each tier, the budget is allocated in this order.
SIGNALS: dict[str, type[Signal]] = {
    SparseEASE.name: SparseEASE,
    ItemStats.name: ItemStats,
    TruncatedSVD.name: TruncatedSVD,
    Repurchase.name: Repurchase,
    RandomWalkKNN.name: RandomWalkKNN,
    Transitions.name: Transitions,
    UserKNN.name: UserKNN,
    LongTailSVD.name: LongTailSVD,
    CLSRGNNSignal.name: CLSRGNNSignal,
    DCCFSignal.name: DCCFSignal,
    DeepNGCFSignal.name: DeepNGCFSignal,
}

# In merged order. The first must apply to every log, and be able to return every item.
SOURCES: dict[str, type[CandidateSource]] = {
    ItemToItemSource.name: ItemToItemSource,
    PopularitySource.name: PopularitySource,
}


def find_signals(profile: DataProfile, tier: Tier) -> list[str]:
    """Return the names of the signals of `tier` that apply to `profile`."""
    return [
        name
        for name, signal in SIGNALS.items()
        if signal.tier == tier and signal.is_applicable(profile)
    ]


def find_sources(profile: DataProfile, signal_names: Collection[str]) -> list[str]:
    """Return the names of the sources that apply to `profile` and need only `signal_names`."""
    return [
        name
        for name, source in SOURCES.items()
        if source.is_applicable(profile) and source.signal_name in (None, *signal_names)
    ]
