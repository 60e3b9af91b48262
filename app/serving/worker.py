"""The state of one serving process."""

import asyncio
import logging
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import cast

import torch
from fastapi import Request

from app.device import select_device
from app.monitoring.runtime_directory import get_runtime_directory
from app.serving.backpressure import BackpressureLimit
from app.serving.batcher import Batcher
from app.serving.model_manager import ModelManager
from app.serving.requests import ListRequest
from app.serving.responses import EncodedResponse
from app.serving.served_list_logger import ServedListLogger
from app.serving.service import RecommendationService
from app.serving.write_queue import Writer
from app.settings import Settings
from domain.timestamps import SECONDS_PER_HOUR
from storage.cache import open_cache
from storage.database import create_database_client
from storage.errors import DatabaseDownError
from storage.model_store.local_cache import LocalModelCache
from storage.model_store.store import ModelStore
from storage.repositories import versions

_REFRESH_INTERVAL_SECONDS = 0.5
_LEASE_RENEWAL_SECONDS = SECONDS_PER_HOUR

logger = logging.getLogger("nextpick")


class Worker:
    def __init__(self, settings: Settings) -> None:
        # This does not connect: `serve` has migrated the schema, and a worker must be able to
        # start during an outage.
        self.database = create_database_client(settings.database)
        self.database.start_health_checks()
        self.model_store = ModelStore(settings.models)
        model_cache = LocalModelCache(self.model_store, get_runtime_directory() / "models")
        self.device = select_device(settings.device)
        self.model_manager = ModelManager(self.database, model_cache, self.device)
        self.served_list_logger = ServedListLogger(
            self.database,
            log_all=settings.shown_days > 0,
            max_bytes=settings.shown_megabytes * 2**20,
        )
        self.writer = Writer(self.database)
        cache = open_cache(settings.redis_url, settings.cache_seconds)
        service = RecommendationService(self.database, cache, self.model_manager)
        self._batcher = Batcher(service.process_requests)
        self._request_limit = BackpressureLimit(settings.max_waiting)
        # A batch is too small to benefit from more threads; more workers use more cores.
        torch.set_num_threads(1)
        threading.Thread(target=self._renew_leases, name="leases", daemon=True).start()

    def _renew_leases(self) -> None:
        """Renew the model store leases. Pruning does too, but may not run for weeks."""
        while True:
            with suppress(DatabaseDownError):
                versions.renew_leases(self.database, self.model_store)
            time.sleep(_LEASE_RENEWAL_SECONDS)

    async def process_requests(self, requests: Sequence[ListRequest]) -> list[EncodedResponse]:
        """Return a response for each of `requests`, or raise the first one's error."""
        with self._request_limit.reserve_capacity(len(requests)):
            responses = await self._batcher.submit_inputs(requests)
        for response in responses:
            if isinstance(response, Exception):
                raise response
        return cast(list[EncodedResponse], responses)

    async def refresh_state(self) -> None:
        """Load the active version and the catalogue changes, by submitting an empty batch."""
        await self._batcher.submit_inputs([])

    async def refresh_periodically(self) -> None:
        """Keep an idle worker's state current, so that it can serve during a database outage."""
        while True:
            await asyncio.sleep(_REFRESH_INTERVAL_SECONDS)
            try:
                await self.refresh_state()
            except Exception as error:
                logger.warning("cannot refresh the worker's state: %s", error, exc_info=True)


def get_worker(request: Request) -> Worker:
    """Routes call this directly: FastAPI's dependency injection costs more than a cache hit."""
    worker: Worker = request.app.state.worker
    return worker
