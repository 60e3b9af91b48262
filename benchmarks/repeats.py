"""Precision@10 of `auto`, "buy again" and recent popularity, on a chronological split.

It takes any event files that `nextpick import` reads. By default it generates four shops' logs.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from app.device import select_device
from benchmarks.protocols import load_event_file
from benchmarks.synthetic_logs import SHOP_PROFILES, write_order_log
from domain.arrays import Array
from domain.dataset import Dataset
from engine.pipeline import Pipeline
from engine.recommender import Recommender
from models.training_spec import TrainingSpec
from models.two_stage.signals.context import DataProfile
from training.evaluation.baselines import build_buy_again_lists, rank_by_recent_popularity
from training.evaluation.cases import Cases
from training.evaluation.tasks import build_cases, split_holdout
from training.fitting import Fitter


def build_returning_user_cases(train: Dataset, test: Dataset) -> Cases:
    """Return a case for each user with positive feedback in both `train` and `test`."""
    cases = build_cases("recommend", train, test, np.random.default_rng(0), fold_in_new_users=False)
    return cases.select_rows(np.flatnonzero(cases.histories.select_positives().lengths))


def compute_precisions(
    pipeline: Pipeline, train: Dataset, test: Dataset, k: int = 10
) -> dict[str, Array]:
    """Return each returning user's precision at `k` on `test`, for `pipeline` and two baselines.

    `pipeline` was fitted on `train`. Its lists are those of a request with no options.
    """
    cases = build_returning_user_cases(train, test)
    recommender = Recommender.from_pipeline(pipeline)
    popular_items = rank_by_recent_popularity(train, k)
    lists = {
        "model": recommender.recommend_indices("recommend", cases.histories, k).items,
        "buy again": build_buy_again_lists(cases.histories, popular_items),
        "bestsellers": np.tile(popular_items, (len(cases), 1)),
    }
    return {name: cases.targets.contains_items(items).sum(1) / k for name, items in lists.items()}


def compare_with_baselines(file: Path, test_share: float, seed: int) -> str:
    data = load_event_file(file)
    if not DataProfile.from_dataset(data, is_session_based=False).has_timestamps:
        return "skipped, because a chronological split needs timestamps"
    train, test = split_holdout(data, "recommend", test_share, np.random.default_rng(seed))
    fitter = Fitter("recommend", TrainingSpec(), select_device("auto"), seed, lambda *_: None)
    pipeline, _ = fitter.fit_pipeline(train)
    precisions = compute_precisions(pipeline, train, test)
    model_precisions, *baseline_precisions = precisions.values()
    best_baseline = max(baseline_precisions, key=np.mean)
    lifts = (model_precisions - best_baseline) / best_baseline.mean()
    standard_error = lifts.std(ddof=1) / np.sqrt(len(lifts))
    means = ", ".join(f"{name} {values.mean():.4f}" for name, values in precisions.items())
    lift = f"{lifts.mean():+.1%} ± {standard_error:.1%}"
    return f"{means}; {lift} over the better baseline, for {len(lifts):,} users"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="*")
    parser.add_argument("--share", type=float, default=0.1, help="the share of events to hold out")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with TemporaryDirectory() as directory:
        synthetic_files = (
            write_order_log(shop, Path(directory, f"{name}.csv"), options.seed)
            for name, shop in SHOP_PROFILES.items()
        )
        for file in options.files or synthetic_files:
            summary = compare_with_baselines(file, options.share, options.seed)
            print(f"{file.name}: {summary}", flush=True)


if __name__ == "__main__":
    main()
