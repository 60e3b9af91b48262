"""The training loop, the metrics and whole training runs."""

from pathlib import Path

import numpy as np
import pytest
import torch

from models.base.rating_predictor import ACCEPT, DEFER, REJECT, Ratings
from models.bayes_mf import BayesMF
from models.papers.dccf import DCCF, DCCFConfig
from models.training_spec import TrainingSpec
from storage.importing.events import import_events
from storage.repositories import versions
from tests.support.synthetic_data import (
    make_clustered_histories,
    make_dataset,
    make_histories,
    write_clustered_events,
)
from training.evaluate import evaluate_split, load_given_split
from training.evaluation.cases import Cases
from training.evaluation.metrics import compute_rating_metrics
from training.evaluation.tasks import evaluate_cases
from training.fit.errors import InvalidTrainingRequestError, TrainingError
from training.fit.loop import compute_learning_rate, train_model
from training.fitting import Fitter, ignore_progress

CPU = torch.device("cpu")
ML_100K = Path(__file__).parents[3] / "shared/data/ml-100k"


def create_model(**settings):
    model = DCCF(DCCFConfig(**settings))
    model.initialise_state(make_dataset(make_clustered_histories()), np.random.default_rng(0))
    return model


def test_training_stops_when_validation_stops_improving():
    scores = iter([0.1, 0.3, 0.2, 0.25, 0.9])
    model = create_model(early_stopping_epochs=2)
    assert train_model(model, np.random.default_rng(0), 9, lambda _: None, scores.__next__) == 2
    assert list(scores) == [0.9]


def test_training_stops_when_it_diverges():
    model = create_model(learning_rate=1e30, normalise=False)
    with pytest.raises(TrainingError, match="diverged: lower learning_rate"):
        train_model(model, np.random.default_rng(0), 3, lambda _: None)


def test_learning_rate_schedules():
    linear = DCCFConfig(learning_rate=1, epochs=4)
    stepped = DCCFConfig(learning_rate=1, schedule="step", decay=0.9)
    assert [compute_learning_rate(linear, epoch) for epoch in (0, 1, 3)] == [1, 0.75, 0.25]
    assert [compute_learning_rate(stepped, epoch) for epoch in (2.9, 3, 6)] == pytest.approx(
        [1, 0.9, 0.81]
    )


def test_ranking_metrics_match_manual_calculation():
    # Popularity decreases with the item index.
    data = make_dataset([[0, 1, 2, 3, 4], [0, 1, 2, 3], [0, 1, 2], [0, 1], [0]])
    pipeline, _ = Fitter(
        "recommend", TrainingSpec(model="popular"), CPU, 0, ignore_progress
    ).fit_pipeline(data)
    # With seen items excluded, the lists are [1, 2] and [0, 1]. Item 9 is unknown.
    cases = Cases(make_histories([0], []), make_histories([2, 4, 9], [0]))
    discount = 1 / np.log2(3)
    assert evaluate_cases(pipeline, "recommend", cases, 2).means == pytest.approx(
        {"recall": (1 / 3 + 1) / 2, "ndcg": (discount / (1 + discount) + 1) / 2, "coverage": 3 / 5}
        | {"light_recall": 1, "light_ndcg": 1}
    )
    cases = Cases(make_histories([0], [1], [1, 1]), make_histories([0], [1], [4]), seen="include")
    assert evaluate_cases(pipeline, "session", cases, 2).means == pytest.approx(
        {"hit": 2 / 3, "mrr": 0.5, "light_hit": 1, "light_mrr": 0.75, "coverage": 2 / 5}
    )
    # The second user's targets have one and two negatives ahead of them.
    cases = Cases(
        make_histories([9], []), make_histories([0], [4, 2]), make_histories([1, 2], [1, 3])
    )
    assert evaluate_cases(pipeline, "rank", cases, 2).means == pytest.approx(
        {"hit": (1 + 1 / 2) / 2, "ndcg": (1 + discount / 2) / 2}
        | {"light_hit": 1 / 2, "light_ndcg": discount / 2}
    )


def test_rating_metrics_match_manual_calculation():
    predicted = Ratings(np.array([4, 4, 3, 2]), np.array([ACCEPT, ACCEPT, DEFER, REJECT]))
    metrics = compute_rating_metrics(
        predicted, make_histories(range(4), ratings=[[4, 1, 4, 2]]), positive_threshold=4
    )
    assert metrics.means == pytest.approx(
        {"rmse": 2.5**0.5, "mae": 1, "deferred": 1 / 4, "mistaken": 1 / 3}
    )


def make_rating_rows(user_count):
    histories = enumerate(make_clustered_histories(user_count))
    return [f"{user},{item},{4 + user % 2}" for user, items in histories for item in items]


def get_model_names(record):
    return {task: pipeline["model"] for task, pipeline in record.pipelines.items()}


@pytest.mark.parametrize(
    ("header", "suffix", "expected"),
    [
        ("user,item", "", {"recommend": "blend"}),
        ("session,item", "", {"session": "blend"}),
        ("user,item,time", ",1700000000", {"recommend": "blend", "session": "blend"}),
        ("user,item,rating", ",4", {"recommend": "blend", "predict": "bayes-mf"}),
    ],
)
def test_auto_selects_tasks_from_the_columns_of_a_small_log(
    run_training, create_log, header, suffix, expected
):
    database = create_log(header, *(f"{index % 10},{index % 13}{suffix}" for index in range(50)))
    record = run_training(database, settings={"epochs": 2})
    assert get_model_names(record) == expected
    assert versions.get_active_version(database) == record


def test_log_without_examples_is_rejected(run_training, create_log):
    with pytest.raises(
        InvalidTrainingRequestError, match="none of the 1 events is positive feedback"
    ):
        run_training(create_log("user,item,type", "u,a,dislike"))
    with pytest.raises(
        InvalidTrainingRequestError, match="without a session with two positive events"
    ):
        run_training(create_log("user,item", "u,a", "v,b"), "clsr-gnn")


def test_one_model_replaces_only_its_own_task(run_training, database, tmp_path):
    import_events(database, [write_clustered_events(tmp_path / "log.csv")], {})
    first = run_training(database, "popular")
    second = run_training(database, "dccf", {"epochs": 1})
    assert get_model_names(second) == {"recommend": "dccf", "session": "popular"}
    assert second.pipelines["session"] == first.pipelines["session"]
    run_training(database, "popular", activate=False)
    assert versions.get_active_version(database) == second


def test_model_for_two_tasks_is_fitted_once(run_training, create_log):
    pipelines = run_training(
        create_log("user,item", "u,a", "u,b"), "a-coupledcf", {"epochs": 1}
    ).pipelines
    assert pipelines["rank"] == pipelines["recommend"]


def test_popularity_serves_lists_beside_a_rating_model(run_training, create_log):
    record = run_training(create_log("user,item,rating", "u,a,1", "u,b,"), "twd-gnn", {"epochs": 1})
    assert get_model_names(record) == {"predict": "twd-gnn", "recommend": "popular"}
    assert record.pipelines["recommend"]["recipe"]["model"] == "auto"
    with pytest.raises(InvalidTrainingRequestError, match="without a rating"):
        run_training(create_log("user,item", "u,a"), "twd-gnn")


def test_auto_skips_rating_model_that_exceeds_memory(run_training, create_log, monkeypatch):
    rows = make_rating_rows(user_count=100)
    monkeypatch.setattr(BayesMF, "estimate_training_bytes", lambda *_: 10**15)
    record = run_training(create_log("user,item,rating", *rows), settings={"epochs": 1}, force=True)
    assert get_model_names(record) == {"recommend": "blend"}
    assert "bayes-mf needs at least" in record.left_out["predict"]


def test_auto_skips_poor_rating_model_and_activates_the_rest(run_training, create_log, monkeypatch):
    rows = make_rating_rows(user_count=400)
    database = create_log("user,item,rating", *rows)
    predict = BayesMF.predict_ratings

    def predict_biased_ratings(*arguments):
        ratings = predict(*arguments)
        return ratings._replace(values=ratings.values - 2)

    monkeypatch.setattr(BayesMF, "predict_ratings", predict_biased_ratings)
    record = run_training(database, settings={"epochs": 1})
    assert get_model_names(record) == {"recommend": "blend"}
    assert "bayes-mf does worse than average" in record.left_out["predict"]
    assert versions.get_active_version(database) == record


def test_auto_drops_the_old_model_of_a_task_that_it_skips(run_training, create_log):
    database = create_log("user,item", "u,a", "u,b", "v,b")
    run_training(database, "popular")
    assert get_model_names(run_training(database, settings={"epochs": 1})) == {"recommend": "blend"}


def test_model_worse_than_popularity_is_held_unless_forced(run_training, create_log):
    database = create_log(
        "session,item",
        *(f"{session},{item}" for session in range(400) for item in (session % 50, "hit")),
    )
    untrainable_settings = {"learning_rate": 1e-9, "epochs": 1}
    assert (
        "worse than bestsellers"
        in run_training(database, "clsr-gnn", untrainable_settings).held_because
    )
    fallback = versions.get_active_version(database).pipelines["session"]
    assert (fallback["model"], fallback["recipe"]["model"]) == ("popular", "clsr-gnn")
    assert run_training(
        database, "clsr-gnn", untrainable_settings, force=True
    ) == versions.get_active_version(database)


@pytest.mark.skipif(not ML_100K.exists(), reason="the MovieLens files are not here")
def test_dccf_outperforms_popularity_on_movielens():
    files = (ML_100K / "u1.base", ML_100K / "u1.test")
    split = load_given_split(
        "recommend", *files, lambda database, file: import_events(database, [file], {})
    )

    def compute_ndcg(model):
        fitter = Fitter("recommend", TrainingSpec(model=model), CPU, 0, ignore_progress)
        metrics, _ = evaluate_split([fitter], split, 20)
        return metrics["ndcg"]

    assert compute_ndcg("dccf") > 1.4 * compute_ndcg("popular")
