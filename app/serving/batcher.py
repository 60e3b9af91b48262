"""Dynamic batching: processes all pending requests in one call, without waiting for more."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

# Requests that are already in socket buffers need this many event loop iterations to be submitted.
_EVENT_LOOP_ITERATIONS = 4

type _Submission[Input, Output] = tuple[Sequence[Input], asyncio.Future[list[Output]]]


class Batcher[Input, Output]:
    """Calls `process_batch`, which returns one output for each input, on a dedicated thread."""

    def __init__(self, process_batch: Callable[[list[Input]], list[Output]]) -> None:
        self._process_batch = process_batch
        self._executor = ThreadPoolExecutor(max_workers=1, thread_name_prefix="batcher")
        self._pending: list[_Submission[Input, Output]] = []
        self._drain_task: asyncio.Task[None] | None = None

    def submit_inputs(self, inputs: Sequence[Input]) -> asyncio.Future[list[Output]]:
        future = asyncio.get_running_loop().create_future()
        self._pending.append((inputs, future))
        if self._drain_task is None or self._drain_task.done():
            self._drain_task = asyncio.create_task(self._drain_queue())
        return future

    async def _drain_queue(self) -> None:
        while self._pending:
            for _ in range(_EVENT_LOOP_ITERATIONS):
                await asyncio.sleep(0)
            batch = self._pending
            self._pending = []
            await self._run_batch(batch)

    async def _run_batch(self, batch: list[_Submission[Input, Output]]) -> None:
        loop = asyncio.get_running_loop()
        all_inputs = [value for inputs, _ in batch for value in inputs]
        try:
            outputs = await loop.run_in_executor(self._executor, self._process_batch, all_inputs)
        except Exception as error:
            if len(batch) > 1:  # retry separately, so that only the faulty submission fails
                for submission in batch:
                    await self._run_batch([submission])
                return
            ((_, future),) = batch
            if not future.done():
                future.set_exception(error)
            return
        remaining_outputs = iter(outputs)
        for inputs, future in batch:
            result = list(islice(remaining_outputs, len(inputs)))
            if not future.done():  # the caller may have cancelled it
                future.set_result(result)
