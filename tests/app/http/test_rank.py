"""/rank, /predict and the catalogue, on an installation with ratings and attributes."""

import json

import numpy as np
import pytest

from tests.support.service import ADMIN_HEADERS, Nextpick
from tests.support.synthetic_data import write_rating_dataset

ATTRIBUTE_FILE_FLAGS = ("--items", "items.csv", "--users", "users.csv")
EPOCH_FLAGS = ("--set", "epochs=16")


@pytest.fixture(scope="module")
def installation(tmp_path_factory):
    installation = Nextpick(tmp_path_factory.mktemp("rated"))
    write_rating_dataset(installation.directory)
    assert (
        installation.run_json_command("import", "ratings.csv", *ATTRIBUTE_FILE_FLAGS)["stored"]
        == 120 * 14 + 40 + 132
    )
    pipelines = installation.run_json_command("train", *EPOCH_FLAGS)["pipelines"]
    assert {task: pipeline["model"] for task, pipeline in pipelines.items()} == {
        "recommend": "blend",
        "predict": "bayes-mf",
        "newcomers": "a-coupledcf",
    }
    return installation


@pytest.fixture(scope="module")
def api(installation):
    with installation.run_server() as client:
        yield client


def get_clusters(item_ids):
    return [item_id[:3] for item_id in item_ids]


def find_top_items(export_directory, user_id):
    """Return the ten items whose exported embeddings score highest for `user_id`."""
    user_embeddings = np.load(export_directory / "users.npy")
    item_embeddings = np.load(export_directory / "items.npy")
    user_ids = json.loads((export_directory / "user_ids.json").read_text())
    item_ids = json.loads((export_directory / "item_ids.json").read_text())
    scores = item_embeddings @ user_embeddings[user_ids.index(user_id)]
    return [item_ids[index] for index in np.argsort(-scores)[:10]]


@pytest.mark.parametrize("task", ["recommend", "rank", "predict"])
@pytest.mark.slow
def test_evaluate_metrics_match_served_responses(installation, api, task):
    """Twelve of the users are known only by their attributes, and four are unknown."""
    rng = np.random.default_rng(0)
    training_csv = (installation.directory / "ratings.csv").read_text()
    test_rows = ["user,item,rating"]
    negative_rows = ["user,item"]
    online_metrics = []
    for user_id in (f"u{number}" for number in range(100, 136)):
        all_items = [f"{cluster}{number}" for cluster in ("tea", "pan") for number in range(21)]
        positive, *negative_items = (
            item
            for item in rng.permutation(all_items)
            if f"\n{user_id},{item}," not in training_csv
        )
        test_rows.append(f"{user_id},{positive},4")
        negative_rows += [f"{user_id},{item}" for item in negative_items]
        if task == "recommend":
            item_ids = api.get_item_ids(f"/recommend/{user_id}", seen="exclude")
            index = item_ids.index(positive) if positive in item_ids else 10
            online_metrics.append((index < 10, (index < 10) / np.log2(index + 2)))
        elif task == "rank":
            body = {"user_id": user_id, "items": [*negative_items, positive]}
            index = api.get_item_ids("/rank", body).index(positive)
            online_metrics.append((index < 10, (index < 10) / np.log2(index + 2)))
        else:
            (item,) = api.request_json("/predict", {"user_id": user_id, "items": [positive]})[
                "items"
            ]
            online_metrics.append((abs(item["rating"] - 4), item["decision"] == "defer"))
    (installation.directory / "test.csv").write_text("\n".join(test_rows))
    (installation.directory / "negatives.csv").write_text("\n".join(negative_rows))
    split_flags = (
        "--train",
        "ratings.csv",
        "--test",
        "test.csv",
        *ATTRIBUTE_FILE_FLAGS,
        *EPOCH_FLAGS,
    )
    task_flags = ("--negatives", "negatives.csv") if task == "rank" else ()
    offline_metrics = installation.run_json_command(
        "evaluate", "--task", task, *split_flags, *task_flags, "--k", 10
    )
    metric_names = {"recommend": ("recall", "ndcg"), "rank": ("hit", "ndcg")}.get(
        task, ("mae", "deferred")
    )
    assert [offline_metrics[name] for name in metric_names] == pytest.approx(
        np.mean(online_metrics, axis=0), abs=1e-4
    )


def test_exported_user_embedding_is_nearest_to_items_of_its_cluster(installation):
    installation.run_command("models", "export", "out")
    output_directory = installation.directory / "out"
    model_names = sorted(path.name for path in output_directory.iterdir())
    assert model_names == ["a-coupledcf", "bayes-mf", "blend"]
    assert get_clusters(find_top_items(output_directory / "blend", "u7")) == ["pan"] * 10
    assert (
        "not an empty directory"
        in installation.run_command("models", "export", "out", exit_code=2).stderr
    )


def test_predictions_preserve_item_order_and_reflect_new_ratings(api):
    body = {"user_id": "critic", "items": ["pan9", "new", "tea9", "pan9"]}
    for rating, expected_decisions in (
        (1, ["accept", "defer", "reject"]),
        (5, ["reject", "defer", "accept"]),
    ):
        api.send_events("tea1", "tea2", "tea3", user_id="critic", rating=rating)
        api.send_events("pan1", "pan2", "pan3", user_id="critic", rating=6 - rating)
        result = api.request_json("/predict", body)
        assert [(item["item_id"], item["decision"]) for item in result["items"]] == [
            *zip(body["items"], expected_decisions, strict=False)
        ]
        assert (result["items"][1]["rating"], result["unknown_items"]) == (3, ["new"])


def test_cold_start_user_is_served_by_attributes_until_first_event(api):
    session_body = {"user_id": "joiner", "items": []}
    assert api.request_json("/recommend/joiner")["source"] == "popular"
    for club in ("tea", "pan"):
        api.put_records("/users", {"user_id": "joiner", "attributes": {"club": club}})
        assert get_clusters(api.get_item_ids("/recommend/joiner")) == [club] * 10
        assert get_clusters(api.get_item_ids("/session/next", session_body)) == [club] * 10
    api.send_events("tea1", "tea2", user_id="joiner")
    assert get_clusters(api.get_item_ids("/recommend/joiner", k=3)) == ["tea"] * 3


def test_new_item_is_ranked_by_its_attributes_immediately(api):
    body = {"user_id": "u0", "items": ["pan3", "oolong"]}
    assert api.get_item_ids("/rank", body) == ["pan3", "oolong"]
    api.put_records("/items", {"item_id": "oolong", "attributes": {"category": "tea"}})
    assert (api.get_item_ids("/rank", body), api.request_json("/rank", body)["unknown_items"]) == (
        ["oolong", "pan3"],
        [],
    )


@pytest.mark.slow
def test_job_for_one_model_replaces_only_its_tasks(installation, api):
    job = api.wait_for_job(api.start_job(model="deep-ngcf", set={"epochs": 3}))
    active_pipelines, previous_pipelines = (
        version["pipelines"]
        for version in api.request_json("/admin/models", headers=ADMIN_HEADERS)["models"]
    )
    assert (job["status"], active_pipelines["recommend"]["model"]) == ("promoted", "deep-ngcf")
    assert (active_pipelines["newcomers"], active_pipelines["predict"]) == (
        previous_pipelines["newcomers"],
        previous_pipelines["predict"],
    )
    assert (
        get_clusters(
            api.get_item_ids("/similar/pan3", k=3) + api.get_item_ids("/recommend/u0", k=3)
        )
        == ["pan"] * 3 + ["tea"] * 3
    )
    installation.run_command("models", "export", "again")
    top_items = find_top_items(installation.directory / "again/deep-ngcf", "u7")
    assert top_items == api.get_item_ids("/recommend/u7", seen="include")
