"""Services of one database whose model stores differ, or were deleted."""

import shutil

from tests.support.servers import create_postgres_database
from tests.support.service import Nextpick


def test_service_with_separate_model_store_is_degraded_and_not_ready(
    create_trained_shop, postgres_url, tmp_path
):
    shop = create_trained_shop(database_url=create_postgres_database(postgres_url))
    replica = Nextpick(tmp_path / "replica", database_url=shop.database_url)
    shutil.copytree(tmp_path / ".nextpick/models", replica.directory / ".nextpick/models")
    with replica.run_server("--no-jobs") as api:
        old_version = api.request_json("/ready")["model_version"]
        shop.run_command("train", "--force")
        response = api.request_json("/recommend/u1")
        assert (response["model_version"], response["degraded"]) == (old_version, ["model"])
        readiness = api.get("/ready")
        assert readiness.status_code == 503
        assert "NEXTPICK_MODEL_STORE" in readiness.text

        shop.run_command("models", "activate", old_version)
        for path in ("/ready", "/recommend/u1"):
            assert api.request_json(path)["degraded"] == []


def test_forced_training_after_model_store_deletion_promotes_complete_version(
    create_trained_shop, tmp_path
):
    shop = create_trained_shop()
    shutil.rmtree(root := tmp_path / ".nextpick/models")
    version = shop.run_json_command("train", "--model", "bpr", "--set=epochs=1", "--force")
    assert (version["active"], version["pipelines"]["session"]["model"]) == (True, "item-knn")
    assert all((root / each["folder"]).is_dir() for each in version["pipelines"].values())
