"""The result cache. Keys contain revisions, so entries expire but are never invalidated."""

import logging
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Protocol

import redis
from cachetools import TTLCache
from redis.backoff import NoBackoff
from redis.maint_notifications import MaintNotificationsConfig
from redis.retry import Retry

_MAX_LOCAL_BYTES = 64 * 2**20
_ENTRY_OVERHEAD_BYTES = 300
_REDIS_TIMEOUT_SECONDS = 0.1
_REDIS_RETRY_SECONDS = 0.5
_PROBE_KEYS = ("nextpick:probe:1", "nextpick:probe:2")  # in different hash slots, like real keys

logger = logging.getLogger("nextpick")


class Cache(Protocol):
    """A cache for one thread. A failure counts as a miss, and sets `is_down`."""

    @property
    def is_down(self) -> bool: ...

    def get_many(self, keys: Sequence[str]) -> list[bytes | None]: ...

    def put_many(self, entries: Mapping[str, bytes]) -> None: ...


class _NoCache:
    is_down = False

    def get_many(self, keys: Sequence[str]) -> list[bytes | None]:
        return [None] * len(keys)

    def put_many(self, entries: Mapping[str, bytes]) -> None:
        pass


class _LocalCache:
    is_down = False

    def __init__(self, ttl_seconds: int) -> None:
        self._entries: TTLCache[str, bytes] = TTLCache(
            _MAX_LOCAL_BYTES,
            ttl_seconds,
            getsizeof=lambda value: len(value) + _ENTRY_OVERHEAD_BYTES,
        )

    def get_many(self, keys: Sequence[str]) -> list[bytes | None]:
        return [self._entries.get(key) for key in keys]

    def put_many(self, entries: Mapping[str, bytes]) -> None:
        self._entries.update(entries)


def connect_to_redis(url: str, timeout_seconds: float) -> redis.Redis:
    """Return a client that fails fast. The defaults block every request while Redis is down."""
    return redis.Redis.from_url(
        url,
        socket_timeout=timeout_seconds,
        socket_connect_timeout=timeout_seconds,
        retry=Retry(NoBackoff(), 0),
        # Otherwise a server's maintenance notification raises both timeouts to 10 s.
        maint_notifications_config=MaintNotificationsConfig(enabled=False),
    )


def probe_redis(client: redis.Redis) -> None:
    """Run the cache's pipeline. A Redis that is full, read-only or a cluster still answers PING."""
    client.mget(_PROBE_KEYS)
    client.set(_PROBE_KEYS[0], "", ex=1)


class _RedisCache:
    def __init__(self, url: str, ttl_seconds: int) -> None:
        self._ttl_seconds = ttl_seconds
        self._redis = connect_to_redis(url, _REDIS_TIMEOUT_SECONDS)
        self.is_down = False

    def get_many(self, keys: Sequence[str]) -> list[bytes | None]:
        pipeline = self._redis.pipeline(transaction=False)
        if keys:
            pipeline.mget(keys)
        replies = self._execute_pipeline(pipeline)
        return list(replies[0]) if replies else [None] * len(keys)

    def put_many(self, entries: Mapping[str, bytes]) -> None:
        pipeline = self._redis.pipeline(transaction=False)
        for key, value in entries.items():
            pipeline.set(key, value, ex=self._ttl_seconds)
        self._execute_pipeline(pipeline)

    def _execute_pipeline(self, pipeline: redis.client.Pipeline) -> list[list[bytes | None]]:
        try:
            return [] if self.is_down else pipeline.execute()
        except redis.RedisError as error:
            logger.error("cannot use Redis: %s", error)
            self.is_down = True
            threading.Thread(target=self._wait_for_recovery, name="redis", daemon=True).start()
            return []

    def _wait_for_recovery(self) -> None:
        """Probe Redis on a background thread, so that no request waits for a timeout."""
        while self.is_down:
            time.sleep(_REDIS_RETRY_SECONDS)
            with suppress(redis.RedisError):
                probe_redis(self._redis)
                self.is_down = False
        logger.info("Redis is back")


def open_cache(url: str | None, ttl_seconds: int) -> Cache:
    """Return a Redis cache, or an in-process one if `url` is None. A TTL of 0 disables it."""
    if not ttl_seconds:
        return _NoCache()
    return _RedisCache(url, ttl_seconds) if url else _LocalCache(ttl_seconds)
