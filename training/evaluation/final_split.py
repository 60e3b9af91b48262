"""The split on which `evaluate --data` and the report measure a finished model."""

import numpy as np

from domain.dataset import Dataset
from domain.histories import NO_TIME
from models.registry import Task
from training.evaluation.tasks import TASKS, split_holdout

_TEST_SHARE = 0.2


def split_test_data(data: Dataset, task: Task, rng: np.random.Generator) -> tuple[Dataset, Dataset]:
    """Return the training and test events. A random split keeps each order on one side, since
    the service never knows part of a future order.
    """
    train, test = split_holdout(data, task, _TEST_SHARE, rng)
    if TASKS[task].uses_sessions or is_split_by_time(train, test, task):
        return train, test
    is_test = np.isin(data.event, test.event)
    _, first_lines, baskets = np.unique(data.basket, return_index=True, return_inverse=True)
    is_test = np.where(data.order != 0, is_test[first_lines][baskets], is_test)
    return data.select_events(~is_test), data.select_events(is_test)


def is_split_by_time(train: Dataset, test: Dataset, task: Task) -> bool:
    if not (len(train) and len(test)):
        return False
    if TASKS[task].uses_sessions:
        return bool(NO_TIME < train.time[-1] <= test.time[0] and train.time[0] < test.time[0])
    # The median, since an order that spans the cut is held out with its earlier lines.
    return bool(NO_TIME < train.time[-1] < test.time[len(test) // 2])
