"""Runs independent function calls as tasks on a Ray cluster."""

import logging
import os
import pickle
import re
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import chdir
from dataclasses import dataclass
from typing import Any

import torch

from storage.errors import StorageError
from training.fit.errors import InvalidTrainingRequestError, TrainingError

_MAX_RETRY_COUNT = 5  # of a task whose process or node was lost
_MAX_PENDING_TASKS_PER_CPU = 2


@dataclass(frozen=True)
class RayExecutor:
    """Runs `function(shared, argument)` on Ray for each argument, and yields results in order."""

    address: str
    device: torch.device

    def __post_init__(self) -> None:
        if self.device.index:
            raise InvalidTrainingRequestError(
                "Ray gives each task a GPU, and calls it cuda:0: set NEXTPICK_DEVICE to cuda, "
                "and choose among GPUs with CUDA_VISIBLE_DEVICES"
            )

    def map_tasks[Shared, Argument, Result](
        self,
        function: Callable[[Shared, Argument], Result],
        shared: Shared,
        arguments: Iterable[Argument],
        *,
        threaded: bool = True,
    ) -> Iterator[Result]:
        ray = self._connect_to_cluster()
        cpu_counts = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
        if (is_cuda := self.device.type == "cuda") and not ray.cluster_resources().get("GPU"):
            raise InvalidTrainingRequestError(
                "the Ray cluster has no GPU: set NEXTPICK_DEVICE to cpu"
            )
        # Half of the smallest node, so that a task can move to any other.
        thread_count = max(min(filter(None, cpu_counts), default=1) // 2, 1) if threaded else 1
        task = ray.remote(
            num_cpus=thread_count, num_gpus=int(is_cuda), max_retries=_MAX_RETRY_COUNT
        )(_run_task)
        payload = ray.put(pickle.dumps((function, shared)))
        pending = deque[Any]()
        try:
            for argument in arguments:
                pending.append(task.remote(payload, argument, thread_count))
                if len(pending) > _MAX_PENDING_TASKS_PER_CPU * max(sum(cpu_counts), 4):
                    yield pickle.loads(ray.get(pending.popleft()))
            while pending:
                yield pickle.loads(ray.get(pending.popleft()))
        except ray.exceptions.RayTaskError as error:
            raise _extract_cause(error) from error  # which holds the traceback from the node
        except ray.exceptions.RayError as error:
            raise TrainingError(f"the Ray cluster failed: {error}") from None

    def _connect_to_cluster(self) -> Any:
        # Ray reads this on import. By default it tries a wrong address 20 times, for 35 s each.
        os.environ.setdefault("RAY_NUM_REDIS_GET_RETRIES", "1")
        os.environ.setdefault("RAY_IGNORE_UNHANDLED_ERRORS", "1")  # only the first is reported
        # Under `uv run`, Ray would upload the working directory, which is sys.prefix below.
        os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
        try:
            import ray
        except ImportError:
            raise InvalidTrainingRequestError(
                "NEXTPICK_RAY_ADDRESS needs Ray: in the checkout, run `pip install '.[ray]'`"
            ) from None
        if not ray.is_initialized():
            try:
                # Ray puts the working directory on its workers' import path. It may hold a models/.
                with chdir(sys.prefix):
                    ray.init(self.address, logging_level=logging.ERROR, log_to_driver=False)
            except Exception as error:  # Ray has no common base class for these
                cause = str(error).partition("\n")[0]
                raise TrainingError(
                    f"cannot join the Ray cluster at {self.address}: {cause}"
                ) from None
        return ray


def _extract_cause(failure: Any) -> BaseException:
    """Return the cause of `failure`, stating that it occurred on a node and not on this machine."""
    if missing := re.search(r"No module named '([\w.]+)'", str(failure)):
        return TrainingError(
            f"a Ray node cannot import {missing[1]}: install the same release of Nextpick on every "
            "node, with the same extras, as with `pip install '.[ray,s3]'`"
        )
    cause: BaseException = failure.cause
    return StorageError(f"on a Ray node, {cause}") if isinstance(cause, StorageError) else cause


def _run_task(payload: bytes, argument: object, thread_count: int) -> bytes:
    """Run one task. Values are pickled, since the kernels reject Ray's read-only shared arrays."""
    torch.set_num_threads(thread_count)
    function, shared = pickle.loads(payload)
    return pickle.dumps(function(shared, argument))
