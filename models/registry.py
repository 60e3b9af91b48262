"""The registry of models, by public name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from models.base.scorer import Config, Scorer
from models.baselines.bpr import BPR, BPRConfig
from models.baselines.item_knn import ItemKNN, ItemKNNConfig
from models.baselines.lightgcn import LightGCNConfig
from models.baselines.popular import PopularityModel
from models.bayes_mf import BayesMF, BayesMFConfig
from models.cost import FitCost
from models.papers.a_coupledcf import ACoupledCF, ACoupledConfig
from models.papers.clsr_gnn import CLSRGNN, CLSRConfig
from models.papers.dccf import DCCF, DCCFConfig
from models.papers.deep_ngcf import DeepNGCF, DeepNGCFConfig
from models.papers.twd_gnn import TWDGNN, TWDConfig
from models.two_stage.model import TwoStageConfig, TwoStageModel

# `newcomers` serves `recommend` and `rank` for cold-start users, who have only attributes.
Task = Literal["recommend", "session", "rank", "predict", "newcomers"]
FitterName = Literal["single_stage", "two_stage"]  # Keys of the table of fitters in `training/`.


@dataclass(frozen=True)
class ModelEntry:
    build_model: Callable[[Any], Scorer]  # Takes an instance of `config_class`.
    config_class: type[Config]
    tasks: tuple[Task, ...]
    paper_settings: Mapping[str, Any] = field(default_factory=dict)
    fitter: FitterName = "single_stage"
    # With `epoch_cost`, `auto` trains the epochs that fit in its budget, but `min_epochs` or more.
    epoch_cost: FitCost | None = None
    min_epochs: int = 1
    accepts_budget: bool = False  # The budget also applies when the model is requested by name.
    requires_examples: bool = True  # False if it can be fitted on a log without training examples.
    uses_event_order: bool = False  # It predicts later events, so it needs a chronological test.


MODELS = {
    "blend": ModelEntry(
        TwoStageModel,
        TwoStageConfig,
        ("recommend", "session"),
        fitter="two_stage",
        accepts_budget=True,
        uses_event_order=True,
    ),
    "bayes-mf": ModelEntry(
        BayesMF, BayesMFConfig, ("predict",), epoch_cost=FitCost(0.005, 0.1, 5, 5), min_epochs=20
    ),
    "popular": ModelEntry(
        PopularityModel, Config, ("recommend", "session"), requires_examples=False
    ),
    "dccf": ModelEntry(DCCF, DCCFConfig, ("recommend",), DCCF.paper_settings),
    "deep-ngcf": ModelEntry(DeepNGCF, DeepNGCFConfig, ("recommend",), DeepNGCF.paper_settings),
    "clsr-gnn": ModelEntry(CLSRGNN, CLSRConfig, ("session",), CLSRGNN.paper_settings),
    "a-coupledcf": ModelEntry(
        ACoupledCF,
        ACoupledConfig,
        ("rank", "recommend"),
        ACoupledCF.paper_settings,
        epoch_cost=FitCost(0.15, 19),
    ),
    "twd-gnn": ModelEntry(TWDGNN, TWDConfig, ("predict",), TWDGNN.paper_settings),
    "bpr": ModelEntry(BPR, BPRConfig, ("recommend",)),
    "lightgcn": ModelEntry(DeepNGCF, LightGCNConfig, ("recommend",)),
    "item-knn": ModelEntry(ItemKNN, ItemKNNConfig, ("recommend", "session")),
}

AUTO_MODELS: dict[Task, str] = {
    "recommend": "blend",
    "session": "blend",
    "rank": "blend",
    "predict": "bayes-mf",
    "newcomers": "a-coupledcf",
}
FALLBACK_MODEL = "popular"
