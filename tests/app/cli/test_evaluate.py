"""`nextpick evaluate` with several models, and options that are given twice."""

import json

import pytest
from typer.testing import CliRunner

from app.cli.main import cli
from models.errors import TrainingSpecError
from models.training_spec import plan_model_training
from tests.support.synthetic_data import generate_order_rows, write_event_csv

BOTH_MODELS = ("--model", "popular", "--model", "item-knn")


def run_evaluate(path, *options):
    arguments = ["evaluate", "--task", "recommend", "--data", str(path), *options]
    return CliRunner().invoke(cli, arguments, catch_exceptions=False).stdout


def test_several_models_are_evaluated_side_by_side(tmp_path):
    path = write_event_csv(tmp_path / "log.csv", generate_order_rows("tastes", user_count=100))
    results = json.loads(run_evaluate(path, *BOTH_MODELS, "--json"))
    assert list(results) == ["popular", "item-knn"]
    for model, metrics in results.items():
        assert metrics["ndcg"] == json.loads(run_evaluate(path, "--model", model, "--json"))["ndcg"]
    rows = [line.split() for line in run_evaluate(path, *BOTH_MODELS).splitlines()]
    assert rows[0] == ["model", "popular", "item-knn"]
    assert rows[2] == ["ndcg", *(str(round(metrics["ndcg"], 4)) for metrics in results.values())]
    assert run_evaluate(path, "--model", "popular").startswith("recall          0.")


def test_setting_applies_only_to_models_that_define_it():
    plans = plan_model_training(["popular", "bpr", "auto"], None, {"epochs": 2, "budget": 5})
    specs = [task_specs["recommend"] for task_specs in plans.values()]
    expected = [({}, None), ({"epochs": 2}, None), ({"epochs": 2}, 5)]
    assert [(spec.set, spec.budget) for spec in specs] == expected
    with pytest.raises(TrainingSpecError, match="no setting 'epochs'"):
        plan_model_training(["popular", "item-knn"], None, {"epochs": 2})


def test_default_list_is_scored_with_its_repeats(tmp_path):
    path = write_event_csv(tmp_path / "log.csv", generate_order_rows("repeats", user_count=100))
    default, unseen_only = (
        json.loads(run_evaluate(path, "--model", "item-knn", "--json", *options))
        for options in ((), ("--seen", "exclude"))
    )
    assert default["cases"] > 1.5 * unseen_only["cases"]


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("train --model popular --model bpr", "given 2 times"),
        ("train --activate --no-activate", "given 2 times"),
        ("import --items a.csv --items=b.csv", "given 2 times"),
        ("recommend u --filter a --filter b", "given 2 times"),
        ("events delete --since 2024-01-01 --since 2020-01-01", "given 2 times"),
        ("evaluate --task rank --task session", "given 2 times"),
        ("train --set epochs=1 --set epochs=2", "epochs has two values"),
        ("import a.csv --map user_id=a --map user_id=b", "user_id has two values"),
        ("train --budget 1 --set budget=2", "not both"),
    ],
)
def test_option_with_two_values_is_rejected(command, expected_message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("app.cli.train.lower_process_priority", lambda: None)
    result = CliRunner().invoke(cli, command.split())
    assert result.exit_code == 2
    assert expected_message in result.stderr
