"""The PostgreSQL and Redis clients' assumptions about servers, poolers and URL options."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import redis

from app.monitoring import health
from app.settings import Settings
from storage.cache import connect_to_redis, open_cache, probe_redis
from storage.database import create_database_client, open_database
from storage.database.schema import state
from storage.errors import StorageError
from tests.support.servers import (
    create_postgres_database,
    find_free_port,
    run_pgbouncer,
    run_redis,
    wait_until,
)


@pytest.mark.parametrize(
    "settings",
    [
        {"pool_mode": "transaction"},
        {"pool_mode": "transaction", "server_round_robin": 1},
    ],
    ids=str,
)
def test_pooler_that_shares_sessions_is_refused_before_any_write(postgres_url, settings):
    direct_database = create_database_client(direct_url := create_postgres_database(postgres_url))
    with run_pgbouncer(direct_url, **settings) as url:
        with pytest.raises(StorageError, match="pool_mode=session"):
            open_database(url)
        pooled_database = create_database_client(url)

        def open_server_session(_):
            with pooled_database.open_connection() as connection:
                connection.exec_driver_sql("SELECT pg_sleep(0.2)")

        with ThreadPoolExecutor() as executor:
            list(executor.map(open_server_session, range(2)))
        with pytest.raises(StorageError, match="pool_mode=session"):
            open_database(url)
        pooled_database.engine.dispose()
    assert not direct_database.has_table(state)
    direct_database.engine.dispose()


def test_pooler_in_session_mode_gives_training_lock_one_holder(postgres_url):
    with run_pgbouncer(create_postgres_database(postgres_url), pool_mode="session") as url:
        databases = [open_database(url), open_database(url)]
        with ExitStack() as stack:
            acquired = [stack.enter_context(each.try_training_lock()) for each in databases]
            assert acquired == [True, False]
        for database in databases:
            database.engine.dispose()


@pytest.mark.parametrize(
    ("query", "expected"),
    [("", ("3", "10")), ("?connect_timeout=20&keepalives_idle=77", ("20", "77"))],
)
def test_database_url_options_override_defaults(postgres_url, query, expected):
    database = create_database_client(f"{postgres_url}/postgres{query}")
    with database.open_connection() as connection:
        parameters = connection.connection.driver_connection.info.get_parameters()
    database.engine.dispose()
    assert (parameters["connect_timeout"], parameters["keepalives_idle"]) == expected


def test_redis_cluster_stays_down_and_is_a_status_problem(tmp_path):
    bus_port = str(find_free_port())
    options = ("--cluster-enabled", "yes", "--cluster-port", bus_port, "--dir", tmp_path)
    with run_redis(*options) as (numbered_url, _):
        client = connect_to_redis(url := numbered_url.removesuffix("/3"), 5)
        client.execute_command("CLUSTER ADDSLOTSRANGE 0 16383")
        wait_until(lambda: client.set("key", ""), 20, redis.RedisError)

        cache = open_cache(url, 300)
        assert (cache.get_many(["a", "b"]), cache.is_down) == ([None, None], True)
        with pytest.raises(redis.RedisError, match="same slot"):
            probe_redis(client)  # which must succeed for `is_down` to be reset
        for each in (url, numbered_url):
            finding = health._check_cache(Settings(redis_url=each))
            assert (finding.level, "cluster mode" in finding.detail) == ("problem", True)


def test_redis_that_refuses_writes_is_a_status_problem():
    with run_redis("--maxmemory", "1") as (url, _):
        finding = health._check_cache(Settings(redis_url=url))
    assert (finding.level, "maxmemory" in finding.detail) == ("problem", True)


def test_maintenance_notification_does_not_raise_redis_timeout():
    """Only commercial servers send one, so a scripted server precedes each GET reply with it."""

    def serve_connection(listener):
        with listener.accept()[0] as peer, peer.makefile("rb") as stream:
            while header := stream.readline():
                command = [stream.readline().strip() for _ in range(2 * int(header[1:]))][1]
                replies = {
                    b"HELLO": b"%1\r\n+proto\r\n:3\r\n",
                    b"GET": b">3\r\n$9\r\nMIGRATING\r\n:1\r\n:15\r\n$1\r\nx\r\n",
                }
                peer.sendall(replies.get(command, b"+OK\r\n"))

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as executor:
        executor.submit(serve_connection, listener)
        with connect_to_redis(f"redis://127.0.0.1:{listener.getsockname()[1]}", 5) as client:
            connection = client.connection_pool.get_connection()
            connection.send_command("GET", "key")
            assert connection.read_response() == b"x"
            assert connection.socket_timeout == 5
