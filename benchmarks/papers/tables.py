"""The papers' tables. A row is a model's name, optionally `paper` for the preset, and settings."""

from typing import NamedTuple

from models.registry import Task
from models.training_spec import TrainingSpec


class Table(NamedTuple):
    dataset: str
    task: Task
    k: int
    rows: dict[str, str]  # These run with every seed.
    single_seed_rows: dict[str, str]  # These are too slow to repeat.


def parse_training_spec(row: str) -> TrainingSpec:
    model, *tokens = row.split()
    settings = dict(token.split("=") for token in tokens if token != "paper")
    return TrainingSpec(model=model, preset="paper" if "paper" in tokens else None, set=settings)


def _build_sweep(base: str, setting: str, *values: object) -> dict[str, str]:
    return {f"{setting} = {value}": f"{base} {setting}={value}" for value in values}


# The loss and the scoring of the tuned defaults, so that the architectures can be compared.
_SOFTMAX = "loss=softmax normalise=true popularity=0.05 l2=0 epochs=20"
_TOP_K_BASELINES = {
    "popular": "popular",
    "item-knn": "item-knn",
    "bpr": "bpr",
    "lightgcn": "lightgcn",
    "bpr, with the softmax loss": f"bpr {_SOFTMAX} learning_rate=0.04",
    "lightgcn, with the softmax loss": f"lightgcn {_SOFTMAX} learning_rate=0.1",
}
_NGCF = "deep-ngcf width=64"  # The baselines' embedding dimension.
# The preset's thousand epochs of small batches would take hours.
_SHORT_NGCF = "deep-ngcf paper epochs=25 batch_size=8192 learning_rate=0.04 schedule=linear"

TABLES = {
    "dccf": Table(
        "ml-100k",
        "recommend",
        10,
        {
            **_TOP_K_BASELINES,
            "dccf": "dccf",
            "local channel only": "dccf global_channel=false",
            "with LeakyReLU": "dccf activation=true",
            "with a linear map": "dccf linear_map=true",
            "with both": "dccf activation=true linear_map=true",
            **_build_sweep("dccf", "orders", 1, 2, 4),
            **_build_sweep("dccf", "neighbours", 10, 50),
            "paper preset": "dccf paper",
            "paper, local channel only": "dccf paper global_channel=false",
            "paper, with LeakyReLU": "dccf paper activation=true",
            "paper, with a linear map": "dccf paper linear_map=true",
            "paper, with both": "dccf paper activation=true linear_map=true",
        },
        {},
    ),
    "deep-ngcf": Table(
        "ml-100k",
        "recommend",
        20,
        {
            **_TOP_K_BASELINES,
            "deep-ngcf": _NGCF,
            "A1, no identity mapping": f"{_NGCF} mapping=0",
            "A2, no activation": f"{_NGCF} activation=none",
            "A3, neither": f"{_NGCF} mapping=0 activation=none",
            **_build_sweep(_NGCF, "layers", 3),
        },
        {
            **_build_sweep(_NGCF, "layers", 20),
            **_build_sweep(_NGCF, "residual", 0.01, 0.1),
            **_build_sweep(_NGCF, "mapping", 0.1),
            **_build_sweep(_NGCF, "l2", 1e-5, 1e-3),
            "paper preset, shortened": _SHORT_NGCF,
            "paper, A1": f"{_SHORT_NGCF} mapping=0",
            "paper, A2": f"{_SHORT_NGCF} activation=none",
            "paper, A3": f"{_SHORT_NGCF} mapping=0 activation=none",
            "paper, 3 layers": f"{_SHORT_NGCF} layers=3",
        },
    ),
    "clsr-gnn": Table(
        "tmall",
        "session",
        20,
        {},
        {
            "popular": "popular",
            "item-knn, from the last click to other items": "item-knn latest=1 itself=false",
            "item-knn": "item-knn",
            "clsr-gnn": "clsr-gnn",
            "SR-GNN-like: no denoising or contrast": "clsr-gnn threshold=0 contrast=0",
            "no denoising": "clsr-gnn threshold=0",
            "no contrast": "clsr-gnn contrast=0",
            **_build_sweep("clsr-gnn", "contrast", 0.02),
            **_build_sweep("clsr-gnn", "width", 32),
        },
    ),
    "a-coupledcf": Table(
        "ml-100k",
        "rank",
        10,
        {
            "popular": "popular",
            "item-knn": "item-knn",
            "bpr": "bpr",
            "a-coupledcf": "a-coupledcf",
            "CoupledCF-like": "a-coupledcf coupling=product attention=false",
            "DeepCF alone": "a-coupledcf attributes=false",
        },
        {
            "harmonic coupling": "a-coupledcf coupling=harmonic",
            "paper preset": "a-coupledcf paper",
        },
    ),
    "a-coupledcf-ablation": Table(
        "book-crossing",
        "rank",
        10,
        {},
        {
            "popular": "popular",
            "item-knn": "item-knn",
            "DeepCF alone": "a-coupledcf attributes=false",
            "attributes alone, no attention": "a-coupledcf deep_cf=false attention=false",
            "attributes alone": "a-coupledcf deep_cf=false",
            "a-coupledcf": "a-coupledcf",
        },
    ),
    "twd-gnn": Table(
        "ml-100k",
        "predict",
        0,
        {
            "cosine user CF": "twd-gnn mode=neighbours epochs=1",
            "twd-gnn": "twd-gnn",
            "no partition: GC-MC": "twd-gnn mode=off",
            "the literal partition": "twd-gnn mode=literal decide_by=neighbours",
        },
        {
            "paper preset": "twd-gnn paper",
            "paper, no partition: GC-MC": "twd-gnn paper mode=off",
            **_build_sweep("twd-gnn mode=literal decide_by=neighbours", "similarity", 0.2, 0.6),
            "alpha = 0.95, beta = 0.1": "twd-gnn mode=literal decide_by=neighbours "
            "accept_disliked=360 reject_liked=180",
        },
    ),
    "twd-gnn-thinned": Table(
        "ml-100k thinned",
        "predict",
        0,
        {"cosine user CF": "twd-gnn mode=neighbours epochs=1", "twd-gnn": "twd-gnn"},
        {},
    ),
}
