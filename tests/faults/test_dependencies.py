"""Outages and recoveries of Redis and PostgreSQL."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import psycopg
import redis

from storage.database import open_database
from tests.support.servers import create_postgres_database, run_postgres, run_redis, wait_until
from tests.support.service import Nextpick, find_worker_processes
from tests.support.traffic import generate_traffic

EVENTS_BODY = {"events": [{"user_id": "u", "item_id": "a"}]}


def get_degraded_components(api):
    return api.request_json("/recommend/u1")["degraded"]


def test_service_survives_redis_hang_crash_and_stale_restart(create_trained_shop, tmp_path):
    with run_redis("--dir", tmp_path) as (url, process):
        shop = create_trained_shop(redis_url=url)
        with shop.run_server() as api, generate_traffic(shop, api.base_url.port) as traffic:
            top_item_id = api.get_item_ids("/recommend/u110")[0]
            redis.Redis.from_url(url).save()

            process.send_signal(signal.SIGSTOP)
            assert get_degraded_components(api) == ["cache"]
            traffic.wait_for_progress()
            process.send_signal(signal.SIGCONT)
            wait_until(lambda: not get_degraded_components(api))

            process.kill()
            process.wait()
            api.send_events(top_item_id, user_id="u110")
            assert get_degraded_components(api) == ["cache"]
            assert "start Redis" in shop.run_command("status", exit_code=1).stdout
            with run_redis("--dir", tmp_path, port=redis.connection.parse_url(url)["port"]):
                assert redis.Redis.from_url(url).dbsize() > 1
                wait_until(lambda: not get_degraded_components(api))
                assert top_item_id not in api.get_item_ids("/recommend/u110")
    assert set(traffic.read_statuses) == set(traffic.write_statuses) == {200}


def test_service_survives_postgresql_hang_shutdown_and_table_lock(create_trained_shop):
    with run_postgres() as server:
        shop = create_trained_shop(database_url=create_postgres_database(server.url))

        def check_outage():
            wait_until(lambda: get_degraded_components(api) == ["database"], timeout=20)
            assert api.get_item_ids("/recommend/u1") == popular_item_ids[1:]
            assert api.post("/events", json=EVENTS_BODY).status_code == 503
            assert api.get("/ready").is_success
            wait_until(lambda: api.get_metrics()["database_up"] == 0)
            traffic.wait_for_progress(require_writes=False)

        def check_recovery():
            wait_until(lambda: not get_degraded_components(api))
            assert api.request_json("/recommend/u1")["source"] == "model"
            traffic.wait_for_progress()

        with shop.run_server() as api, generate_traffic(shop, api.base_url.port) as traffic:
            popular_item_ids = api.get_item_ids("/popular", k=11)
            api.put_records("/items", {"item_id": popular_item_ids[0], "available": False})
            traffic.wait_for_progress()
            with server.suspend_processes():
                check_outage()
                assert "NEXTPICK_DATABASE_URL" in shop.run_command("status", exit_code=1).stdout
            check_recovery()
            for mode in ("immediate", "fast"):
                server.stop_server(mode)
                check_outage()
                server.start_server()
                check_recovery()
            with psycopg.connect(shop.database_url) as connection:
                connection.execute("LOCK TABLE users")
                check_outage()
            check_recovery()
            assert api.wait_for_job(api.start_job())["status"] == "promoted"
        assert set(traffic.read_statuses) == {200}


def test_idle_workers_refresh_availability_and_start_without_database(create_trained_shop):
    with run_postgres() as server:
        shop = create_trained_shop(database_url=create_postgres_database(server.url))
        with shop.run_server("--workers", 2) as api:
            api.wait_for_model_loads(2)
            top_item_id = api.get_item_ids("/popular")[0]
            api.put_records("/items", {"item_id": top_item_id, "available": False})
            shop.run_command("models", "list")  # The workers are idle for over a second.
            server.stop_server()
            assert top_item_id not in api.get_item_ids("/popular")

            find_worker_processes(api.process)[0].kill()
            wait_until(lambda: len({record["process"] for record in api.read_log_records()}) == 4)
            server.start_server()
            api.wait_for_model_loads(3)
            with server.suspend_processes():
                api.process.terminate()
                assert api.process.wait(30) == 0


def test_worker_killed_while_unresponsive_is_replaced_before_heartbeat_timeout(tmp_path):
    with Nextpick(tmp_path).run_server("--workers", 2) as api:
        workers = find_worker_processes(api.process)
        workers[0].suspend()
        time.sleep(1.5)  # The supervisor checks its workers twice a second.
        workers[0].kill()
        wait_until(lambda: set(find_worker_processes(api.process)) - set(workers), timeout=30)


def test_replicas_migrate_new_database_concurrently(tmp_path, database_url):
    shop = Nextpick(tmp_path, database_url=database_url)
    with ExitStack() as stack:
        replicas = [stack.enter_context(shop.start_process("models", "list")) for _ in range(5)]
        assert [replica.wait(60) for replica in replicas] == [0] * 5
    with open_database(database_url).open_connection() as connection:
        assert connection.exec_driver_sql("SELECT count(*) FROM state").scalar() == 1


def test_database_of_newer_release_is_rejected_and_unchanged(tmp_path, database, database_url):
    with database.begin_write() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '999'")
    shop = Nextpick(tmp_path, database_url=database_url)
    run_failing_command = partial(shop.run_command, exit_code=1)
    with ThreadPoolExecutor() as pool:
        for result in pool.map(run_failing_command, ("worker", "train", "status")):
            assert "newer Nextpick" in result.stdout + result.stderr
    with database.open_connection() as connection:
        assert connection.exec_driver_sql("SELECT * FROM alembic_version").all() == [("999",)]
