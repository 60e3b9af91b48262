"""Progress bars with a time estimate, on standard error."""

import time
from collections.abc import Callable
from datetime import timedelta

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

_LOG_INTERVAL_SECONDS = 10


class TrainingProgress(Progress):
    """Shows one bar per model. If standard error is not a terminal, prints periodic lines."""

    def __init__(self) -> None:
        super().__init__(
            TextColumn("{task.description}"),
            BarColumn(),
            TaskProgressColumn(),
            TimeElapsedColumn(),
            TextColumn("left:"),
            TimeRemainingColumn(),
            console=Console(stderr=True),
            speed_estimate_period=120,
            redirect_stdout=False,
        )
        self._last_log_time = time.monotonic()

    def create_callback(self, model_labels: list[str]) -> Callable[[str, float], None]:
        """Add a bar for each of `model_labels`, and return the function that updates the bars."""
        task_ids = {
            label: self.add_task(label, start=False, total=1)
            for label in dict.fromkeys(model_labels)
        }

        def update_progress(label: str, fraction: float) -> None:
            if label not in task_ids:  # the promotion check may fit additional models
                task_ids[label] = self.add_task(label, total=1)
            task_id = task_ids[label]
            self.start_task(task_id)
            self.update(task_id, completed=fraction)
            is_due = time.monotonic() > self._last_log_time + _LOG_INTERVAL_SECONDS
            if not is_due or self.console.is_terminal:
                return
            if remaining_seconds := self.tasks[task_id].time_remaining:
                remaining_time = timedelta(seconds=remaining_seconds)
                self.console.print(f"{label} {fraction:.0%}, about {remaining_time} left")
                self._last_log_time = time.monotonic()

        return update_progress
