"""The wheel, and the containers' commands and settings run as plain processes."""

import json
import platform
import re
import subprocess
import sys
import tomllib
import zipfile
from itertools import chain
from pathlib import Path

import psycopg
import pytest
import redis
import yaml

from app.platform_support import require_supported_platform
from tests.support.servers import run_postgres, run_redis, wait_until
from tests.support.service import Nextpick
from tests.support.synthetic_data import write_clustered_events

ROOT = Path(__file__).parents[2]
PACKAGES = ("app", "training", "engine", "models", "domain", "storage", "migrations")


def test_wheel_contains_exactly_the_source_files(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel_files = {name for name in wheel.namelist() if ".dist-info/" not in name}
    files = (file for package in PACKAGES for file in (ROOT / package).rglob("*"))
    sources = (file for file in files if file.suffix in (".py", ".html", ".css", ".js"))
    assert wheel_files == {str(file.relative_to(ROOT)) for file in sources}


def test_compose_publishes_only_the_api_and_has_no_default_password():
    text = (ROOT / "docker-compose.yml").read_text()
    services = yaml.safe_load(text)["services"]
    assert [name for name, service in services.items() if "ports" in service] == ["api"]
    assert set(re.findall(r"\$\{\w+_PASSWORD(.{2})", text)) == {":?"}


def test_compose_passes_every_variable_in_dotenv_to_both_containers():
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    for name in ("api", "worker"):
        assert [entry["path"] for entry in services[name]["env_file"]] == [".env"]


def test_constraints_pin_every_dependency_and_name_no_host():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = chain(project["dependencies"], *project["optional-dependencies"].values())
    names = {re.match(r"[\w-]+", requirement)[0] for requirement in requirements}
    constraints = (ROOT / "constraints.txt").read_text()
    assert names - set(re.findall(r"^([\w-]+)==", constraints, re.MULTILINE)) == {"nextpick"}
    assert "://" not in constraints


@pytest.mark.parametrize(
    ("system", "machine", "expected_message"),
    [("Windows", "AMD64", "native Windows"), ("Darwin", "x86_64", "Intel Macs")],
)
def test_unsupported_platform_exits_with_one_sentence(
    monkeypatch, system, machine, expected_message
):
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(platform, "machine", lambda: machine)
    with pytest.raises(SystemExit, match=expected_message):
        require_supported_platform()


@pytest.mark.slow
def test_compose_commands_and_settings_work_together(tmp_path):
    text = re.sub(r"\$\{\w+_PASSWORD.*?\}", "0a1b2c", (ROOT / "docker-compose.yml").read_text())
    services = yaml.safe_load(re.sub(r"\$\{\w+:-(.*?)\}", r"\1", text))["services"]
    health_command = json.loads(re.search(r"CMD (\[.*\])", (ROOT / "Dockerfile").read_text())[1])
    command = [word.replace("0.0.0.0", "127.0.0.1") for word in services["api"]["command"]]
    with (
        run_postgres() as postgres,
        run_redis(*services["redis"]["command"][1:]) as (redis_url, _),
    ):
        with psycopg.connect(f"{postgres.url}/postgres", autocommit=True) as connection:
            connection.execute("CREATE ROLE nextpick LOGIN PASSWORD '0a1b2c'")
            connection.execute("CREATE DATABASE nextpick OWNER nextpick")
        shop = Nextpick(tmp_path, home=tmp_path / "data")
        for name, value in services["api"]["environment"].items():
            value = (value or "").replace("postgres:5432", postgres.url.partition("@")[2])
            shop.env[name] = value.replace("redis:6379", redis_url.split("/")[2])
        shop.env["NEXTPICK_HOME"] = str(tmp_path / "data")  # the volume

        assert services["worker"]["environment"] == services["api"]["environment"]
        with (
            shop.run_server(*command[2:]) as api,
            shop.start_process(*services["worker"]["command"][1:]),
        ):
            probe = health_command[-1].replace("8000", str(api.base_url.port))
            subprocess.run([sys.executable, "-c", probe], check=True)
            shop.run_command("import", write_clustered_events(tmp_path / "log.csv"))
            assert api.get("/popular").status_code == 401
            api.headers["X-API-Key"] = (tmp_path / "data/api.key").read_text().strip()
            admin_key = (tmp_path / "data/admin.key").read_text().strip()
            api.headers["Authorization"] = f"Bearer {admin_key}"
            api.request_json("/admin/retrain", {"model": "popular"})
            wait_until(lambda: api.get("/ready").is_success)
            assert len(api.get_item_ids("/popular")) == 10
            assert redis.Redis.from_url(shop.env["NEXTPICK_REDIS_URL"]).dbsize() == 1
