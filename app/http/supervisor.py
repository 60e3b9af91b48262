"""Runs the application under uvicorn, in this process or in several supervised ones."""

import logging
import multiprocessing
import os
import signal
import socket
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

import uvicorn

from app.http.limits import IDLE_TIMEOUT_SECONDS, raise_file_limit
from app.monitoring.logs import start_logging
from app.settings import load_settings

_DRAIN_TIMEOUT_SECONDS = 25
_STOP_TIMEOUT_SECONDS = 2 * _DRAIN_TIMEOUT_SECONDS  # a worker also flushes its served lists
_POLL_INTERVAL_SECONDS = 0.25
_HEARTBEAT_TIMEOUT_SECONDS = 120  # importing PyTorch on a busy machine is slow
_MAX_START_ATTEMPTS = 3
_MAX_BACKOFF_SECONDS = 60

logger = logging.getLogger("nextpick")


def run_workers(host: str, port: int, worker_count: int, *, no_key: bool) -> bool:
    """Serve until SIGINT or SIGTERM. Return False if the workers cannot start."""
    raise_file_limit()
    config = uvicorn.Config(
        "app.application:" + ("create_keyless_app" if no_key else "create_app"),
        factory=True,
        host=host,
        port=port,
        workers=worker_count,
        log_config=None,
        access_log=False,
        proxy_headers=False,
        http="app.http.protocol:LimitedProtocol",
        ws="none",
        timeout_keep_alive=IDLE_TIMEOUT_SECONDS,
        timeout_graceful_shutdown=_DRAIN_TIMEOUT_SECONDS,
    )
    if worker_count > 1:
        return supervise_workers(config)
    server = uvicorn.Server(config)
    with suppress(KeyboardInterrupt, SystemExit):  # a signal, or uvicorn's own exit status
        server.run()
    return server.started or server.should_exit


def supervise_workers(config: uvicorn.Config) -> bool:
    """Replace the workers that exit or hang. Return False once none of them can start.

    uvicorn's supervisor has no backoff, and stops every worker when one fails its lifespan.
    """
    stop_signals: list[int] = []
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda received, _frame: stop_signals.append(received))
    with config.bind_socket() as listener:
        slots = [_WorkerSlot(config, listener) for _ in range(config.workers)]
        try:
            while not stop_signals:
                for slot in slots:
                    slot.monitor_process()
                if all(slot.failed_start_count >= _MAX_START_ATTEMPTS for slot in slots):
                    logger.error("every worker failed to start %d times", _MAX_START_ATTEMPTS)
                    return False
                time.sleep(_POLL_INTERVAL_SECONDS)
        finally:
            _stop_processes([slot.process for slot in slots if slot.process])
    return True


class _WorkerSlot:
    """Runs one worker process at a time. A failed start is retried with exponential backoff."""

    def __init__(self, config: uvicorn.Config, listener: socket.socket) -> None:
        self._config = config
        self._listener = listener
        self.process: BaseProcess | None = None
        self.failed_start_count = 0  # consecutive
        self._retry_at = 0.0

    def monitor_process(self) -> None:
        if self.process is None:
            if time.monotonic() >= self._retry_at:
                self._start_process()
            return
        self._read_heartbeats()
        if time.monotonic() - self._heartbeat_at > _HEARTBEAT_TIMEOUT_SECONDS:
            self.process.kill()
        if (exit_code := self.process.exitcode) is not None:
            self._record_exit(exit_code)

    def _start_process(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._heartbeats, sender = context.Pipe(duplex=False)
        self._heartbeat_at = time.monotonic()
        self._has_started = False
        process = context.Process(target=_run_worker, args=(self._config, self._listener, sender))
        with sender:
            try:
                process.start()
                self.process = process
            except OSError as error:  # for example, out of memory
                logger.error("cannot create a worker process: %s", error)
                self._record_exit(None)

    def _read_heartbeats(self) -> None:
        with suppress(EOFError):  # the process has exited
            while self._heartbeats.poll():
                self._has_started = self._heartbeats.recv()
                self._heartbeat_at = time.monotonic()
        if self._has_started:
            self.failed_start_count = 0

    def _record_exit(self, exit_code: int | None) -> None:
        self._heartbeats.close()
        self.process = None
        backoff = 0
        if not self._has_started:
            backoff = min(2**self.failed_start_count, _MAX_BACKOFF_SECONDS)
            self.failed_start_count += 1
        self._retry_at = time.monotonic() + backoff
        message = "a worker exited" if self._has_started else "a worker failed to start"
        logger.error(message, extra={"exit_code": exit_code, "retry_seconds": backoff})


def _stop_processes(processes: list[BaseProcess]) -> None:
    deadline = time.monotonic() + _STOP_TIMEOUT_SECONDS
    for process in processes:
        process.terminate()
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
        process.kill()
        process.join()


def _run_worker(config: uvicorn.Config, listener: socket.socket, heartbeats: Connection) -> None:
    start_logging(load_settings())
    server = uvicorn.Server(config)
    threading.Thread(target=_send_heartbeats, args=(server, heartbeats), daemon=True).start()
    with suppress(KeyboardInterrupt):  # uvicorn raises the signal again after draining
        server.run([listener])


def _send_heartbeats(server: uvicorn.Server, heartbeats: Connection) -> None:
    """Shut down if the supervisor exits: an orphaned worker would keep the port bound."""
    with suppress(BrokenPipeError):
        while True:
            heartbeats.send(server.started)
            time.sleep(_POLL_INTERVAL_SECONDS)
    os.kill(os.getpid(), signal.SIGTERM)
