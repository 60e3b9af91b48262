"""The command line's output, messages and exit statuses."""

import re
import socket
import subprocess
import sys

import pytest
from typer.main import get_command

from app.cli.main import cli
from tests.support.servers import find_free_port
from tests.support.service import Nextpick
from tests.support.synthetic_data import write_clustered_events


@pytest.mark.slow
def test_import_train_and_evaluate_print_their_results(tmp_path):
    shop = Nextpick(tmp_path)
    path = write_clustered_events(tmp_path / "log.csv", user_count=300)
    row_count = len(path.read_text().splitlines())
    path.write_text(path.read_text() + "u1,tea1,never\n")
    assert shop.run_json_command("import", path) == {
        "read": row_count,
        "stored": row_count - 1,
        "duplicates": 0,
        "rejected": 1,
    }
    second_import = shop.run_command("import", path)
    assert f"0 stored, {row_count - 1:,} duplicates, 1 rejected" in second_import.stdout
    assert f"line {row_count + 1}: timestamp is 'never'" in second_import.stderr

    training = shop.run_command("train", "--model", "dccf", "--set", "epochs=2", "--no-activate")
    heading, dccf, baseline, _, hint = (line.split() for line in training.stdout.splitlines())
    assert (heading[0], dccf[:2], baseline[0]) == (
        "recommend:",
        ["dccf", "recall"],
        "bestsellers",
    )
    assert "100%" in training.stderr
    shop.run_command(*hint[-3:])
    assert shop.run_command("models", "list").stdout.startswith(f"* {hint[-1]}")

    other_shop = Nextpick(tmp_path / "elsewhere")
    result = other_shop.run_json_command(
        "evaluate", "--task", "session", "--data", path, "--model", "popular"
    )
    assert 0 < result["mrr"] < result["hit"] < 1
    assert not (other_shop.directory / ".nextpick").exists()


@pytest.mark.slow
def test_evaluate_prints_signal_decisions_and_warns_of_nonchronological_split(tmp_path):
    shop = Nextpick(tmp_path)
    header, *rows = (
        write_clustered_events(tmp_path / "all.csv", user_count=600).read_text().splitlines()
    )
    (tmp_path / "train.csv").write_text("\n".join([header, *rows[::2]]))
    (tmp_path / "test.csv").write_text("\n".join([header, *rows[1::2]]))
    split = ("--train", "train.csv", "--test", "test.csv")
    stderr = shop.run_command("evaluate", "--task", "recommend", *split, "--budget", 2).stderr
    assert "add --map timestamp=" in stderr
    assert "on a budget of 2 s" in stderr
    assert re.search(r"neighbours +(kept|dropped) .* s a fit", stderr)
    assert re.search(r"deep-ngcf +not tried", stderr)


@pytest.mark.parametrize(
    ("arguments", "settings", "message"),
    [
        ("import missing.csv", {}, "missing.csv: No such file"),
        ("import missing.csv --map user", {}, "expected NAME=VALUE"),
        ("train", {}, "no events yet"),
        ("train --set widht=3", {}, "no setting 'widht'"),
        ("train", {"device": "cuda:99"}, "NEXTPICK_DEVICE is cuda:99"),
        ("evaluate --task session --model dccf --data x", {}, "dccf does not serve"),
        ("serve --host 0.0.0.0 --no-key", {}, "loopback"),
        ("models activate v9", {}, "no model version 'v9'"),
        ("models activate \udcff", {}, "expected UTF-8"),
        ("jobs cancel \udcff", {}, "expected UTF-8"),
        ("keys retire api", {"api_key": ""}, "check NEXTPICK_HOME"),
        ("train", {"model_store": "app.py/x"}, "NEXTPICK_MODEL_STORE: app.py is not a directory"),
        ("models list", {"device": "gpu"}, "NEXTPICK_DEVICE: expected auto, cpu"),
        ("models list", {"cache_seconds": "-1"}, "NEXTPICK_CACHE_SECONDS: "),
        ("models list", {"database_url": "mysql://u:secret@h/d"}, "NEXTPICK_DATABASE_URL: "),
        ("models list", {"database_url": "postgresql://u:a@secret@h/d"}, "write @ as %40"),
        ("models list", {"redis_url": "redis://:12/secret@h"}, "write @ as %40"),
        ("models list", {"redis_url": "redis://:secret"}, "NEXTPICK_REDIS_URL: "),
        ("status", {"redis_url": "redis://h?ssl_cert_reqs=none"}, "NEXTPICK_REDIS_URL: "),
        ("models list", {"api_key": "secret é"}, "NEXTPICK_API_KEY: "),
        ("models list", {"home": "app.py"}, "NEXTPICK_HOME: app.py is not a directory"),
    ],
)
def test_usage_error_prints_one_message_and_exits_with_status_2(
    tmp_path, arguments, settings, message
):
    stderr = Nextpick(tmp_path, **settings).run_command(*arguments.split(), exit_code=2).stderr
    assert message in stderr
    assert "secret" not in stderr


def test_unreachable_database_error_omits_password(tmp_path):
    shop = Nextpick(tmp_path, database_url=f"postgresql://u:secret@127.0.0.1:{find_free_port()}/d")
    stderr = shop.run_command("models", "list", exit_code=1).stderr
    assert "cannot use the database" in stderr
    assert "secret" not in stderr


def test_unencodable_host_name_is_reported_as_unknown_host(tmp_path):
    result = Nextpick(tmp_path).run_command("serve", "--host", "é..é", exit_code=1)
    assert "no such host" in result.stderr


def test_port_in_use_is_reported_before_import_and_training(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        _, port = listener.getsockname()
        stderr = Nextpick(tmp_path).run_command("run", "--port", port, exit_code=1).stderr
    assert "try another --port" in stderr
    assert not (tmp_path / ".nextpick").exists()


@pytest.mark.parametrize("command", ["run", "import", "train", "evaluate", "report"])
def test_file_reading_command_accepts_flags_that_import_errors_suggest(command):
    flags = {
        flag for parameter in get_command(cli).commands[command].params for flag in parameter.opts
    }
    assert {"--encoding", "--decimal", "--sheet"} <= flags


def test_help_does_not_import_pytorch():
    script = "from app.cli.main import main; main()"
    command = [sys.executable, "-X", "importtime", "-c", script, "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported_modules = {line.split()[-1] for line in result.stderr.splitlines()}
    assert "app.cli.train" in imported_modules
    assert "torch" not in imported_modules
