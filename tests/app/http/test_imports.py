"""File imports, through the commands and the admin routes."""

import gzip
import json

from typer.testing import CliRunner

from app.cli.main import cli
from tests.support.service import ADMIN_HEADERS, Nextpick

ORDERS_CSV = "Order No,Customer,SKU\n1,jo,tea\n1,jo,mug\n2,al,\n"
EXPECTED_COUNTS = {"read": 3, "stored": 2, "duplicates": 0, "rejected": 1}


def test_import_dry_run_export_and_undo(tmp_path):
    installation = Nextpick(tmp_path)
    (tmp_path / "orders.csv").write_text(ORDERS_CSV)
    dry_run = installation.run_command("import", "orders.csv", "--dry-run", "--rejects", "bad.csv")
    assert "order_id (from 'Order No')" in dry_run.stderr
    assert '"4","the item_id is empty"' in (tmp_path / "bad.csv").read_text()
    assert installation.run_json_command("import", "orders.csv") == EXPECTED_COUNTS
    assert installation.run_json_command("export", "copy") == {"users": 1, "items": 0, "events": 2}
    assert installation.run_json_command("imports", "undo", 1) == {"import_id": 1, "undone": 2}
    assert installation.run_json_command("import", "copy")["stored"] == 3  # includes the user
    assert "undone  orders.csv" in installation.run_command("imports", "list").stdout


def test_map_option_without_event_file_is_rejected():
    result = CliRunner().invoke(cli, ["import", "--items", "a.csv", "--map", "item_id=Code"])
    assert (result.exit_code, "--map" in result.output) == (2, True)


def test_admin_uploads_file_and_undoes_import(tmp_path):
    with Nextpick(tmp_path).run_server("--no-jobs") as api:

        def upload_file(content, **query):
            return api.post("/admin/imports", content=content, params=query, headers=ADMIN_HEADERS)

        assert api.post("/admin/imports", content=ORDERS_CSV).status_code == 403
        # Larger than the other routes' body limit, and without Content-Length.
        padded_body = iter([gzip.compress(ORDERS_CSV.encode()), bytes(17 * 2**20)])
        report = upload_file(padded_body, name="orders.csv.gz").json()
        assert report.items() >= EXPECTED_COUNTS.items()
        assert report["files"][0]["reasons"] == ["orders.csv.gz, line 4: the item_id is empty"]
        response = upload_file(json.dumps([{"title": "Tea"}]), kind="items")
        assert (response.status_code, "no item_id column" in response.text) == (422, True)
        (import_record,) = api.get("/admin/imports", headers=ADMIN_HEADERS).json()["imports"]
        undo_path = f"/admin/imports/{import_record['import_id']}/undo"
        assert [api.post(undo_path, headers=ADMIN_HEADERS).status_code for _ in range(2)] == [
            200,
            409,
        ]
