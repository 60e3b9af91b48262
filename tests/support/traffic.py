"""Background reads and writes that continue through a fault, and record their responses."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from threading import Event

import httpx
from sqlalchemy import func, select

from storage.database import open_database
from storage.database.schema import events
from tests.support.servers import wait_until
from tests.support.service import Client

BATCH_SIZE = 5
_CONNECTION_FAILED = 0  # This is counted as the status of a request that got no response.


class Traffic:
    def __init__(self):
        self.read_statuses = Counter()
        self.write_statuses = Counter()
        self.model_versions = set()
        self.acknowledged_batches = set()
        self.stop_event = Event()
        self._request_numbers = count()

    def wait_for_progress(self, *, require_writes=True):
        """Wait for more successful reads, and for more successful writes if `require_writes`."""
        min_reads = self.read_statuses[200] + 6
        min_writes = self.write_statuses[200] + 3 if require_writes else 0
        wait_until(
            lambda: self.read_statuses[200] >= min_reads and self.write_statuses[200] >= min_writes
        )

    def request_list(self, client):
        response = client.get(f"/recommend/u{next(self._request_numbers) % 100}")
        if response.is_success:
            assert len(response.json()["items"]) == 10
            self.model_versions.add(response.json()["model_version"])
        return response.status_code

    def send_batch(self, client):
        """Send events without event ids, so that deduplication cannot hide a double write."""
        name = f"batch-{next(self._request_numbers)}"
        batch = [{"user_id": name, "item_id": name, "type": "impression"}] * BATCH_SIZE
        response = client.post("/events", json={"events": batch})
        if response.is_success:
            self.acknowledged_batches.add(name)
        else:
            assert response.headers["Retry-After"]
        return response.status_code

    def repeat_request(self, send_request, status_counts, port):
        with Client(port) as client:
            while not self.stop_event.is_set():
                try:
                    status_counts[send_request(client)] += 1
                except httpx.TransportError:
                    status_counts[_CONNECTION_FAILED] += 1
                time.sleep(0.01)


@contextmanager
def generate_traffic(shop, port):
    """Yield the traffic to `shop` on `port`, from two readers and two writers.

    On exit, require that no read had an error status and each acknowledged batch is stored once.
    """
    traffic = Traffic()
    reader = (traffic.request_list, traffic.read_statuses)
    writer = (traffic.send_batch, traffic.write_statuses)
    with ThreadPoolExecutor() as pool:
        futures = [
            pool.submit(traffic.repeat_request, send_request, status_counts, port)
            for send_request, status_counts in [reader, writer] * 2
        ]
        try:
            traffic.wait_for_progress()
            yield traffic
        finally:
            traffic.stop_event.set()
    for future in futures:
        future.result()
    assert set(traffic.read_statuses) <= {_CONNECTION_FAILED, 200}
    assert set(traffic.write_statuses) <= {_CONNECTION_FAILED, 200, 503}
    event_counts = _count_events_by_batch(shop.database_url)
    assert traffic.acknowledged_batches <= event_counts.keys()
    assert set(event_counts.values()) == {BATCH_SIZE}


def _count_events_by_batch(database_url):
    query = select(events.c.item_id, func.count()).where(events.c.item_id.like("batch-%"))
    database = open_database(database_url)
    with database.open_connection() as connection:
        event_counts = dict(connection.execute(query.group_by(events.c.item_id)).all())
    database.engine.dispose()
    return event_counts
