"""`nextpick evaluate`: fit as `train` does, then score the recommender that would be served."""

import resource
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from domain.dataset import Dataset
from domain.histories import NO_TIME
from domain.items import Item, select_representatives
from engine import routing
from engine.catalogue.catalogue import Catalogue
from engine.pipeline import SeenPolicy
from engine.recommender import Recommender
from models.registry import Task
from models.training_spec import TrainingSpec
from storage.database import Database, open_database
from storage.repositories.catalogue import read_all_items
from storage.repositories.histories import read_user_keys
from training.evaluation.cases import Cases
from training.evaluation.final_split import split_test_data
from training.evaluation.holdout import Holdout
from training.evaluation.tasks import TASKS, build_cases, has_examples, is_trained_by_auto
from training.fit.errors import InvalidTrainingRequestError
from training.fitting import Fitter
from training.loading import load_dataset

Importer = Callable[[Database, Path], object]  # imports a file of events, and any attributes

_UNUSED_KEY_OFFSET = 2**60  # no user key of a real log has this magnitude


@dataclass(frozen=True)
class Split:
    task: Task
    train: Dataset
    cases: Cases
    catalogue: list[Item]

    @property
    def is_out_of_time(self) -> bool:
        """Whether most targets precede the end of `train`, as they do in a random split."""
        times = self.cases.targets.time[self.cases.targets.time != NO_TIME]
        return len(times) > 0 and bool(np.median(times) < np.quantile(self.train.time, 0.9))

    def select_serving_tasks(self, specs: Mapping[Task, TrainingSpec]) -> list[Task]:
        """Return the tasks of `specs` that the cases are routed to, with the default first."""
        trained_tasks = [
            task
            for task, spec in specs.items()
            if spec.model != "auto" or TASKS[task].auto_condition
        ]
        default_task = routing.resolve_task(self.task, trained_tasks)
        if routing.COLD_START_TASK in trained_tasks and self._needs_cold_start_model():
            return [default_task, routing.COLD_START_TASK]
        return [default_task]

    def _needs_cold_start_model(self) -> bool:
        if self.task not in routing.COLD_START_KINDS:
            return False
        if not is_trained_by_auto(routing.COLD_START_TASK, self.train):
            return False
        has_item_attributes = len(self.train.item_attribute_encoder) > 0
        products = select_representatives(self.catalogue) if has_item_attributes else {}
        is_cold = routing.get_cold_start_mask(
            self.cases.histories,
            self.cases.merge_candidates(),
            item_count=self.train.item_count,
            cold_start_item_count=len({*self.train.item_ids, *products}),
        )
        return bool(is_cold.any())


def load_given_split(
    task: Task,
    train_file: Path,
    test_file: Path,
    load: Importer,
    seed: int = 0,
    negatives_file: Path | None = None,
    seen: SeenPolicy = "auto",
) -> Split:
    with open_temporary_database(train_file, load) as database:
        train = _select_training_events(load_dataset(database), task)
        key_by_user_id = read_user_keys(database)
        items = read_all_items(database)

    def load_aligned_dataset(file: Path) -> Dataset:
        """Load `file` with the user keys of `train`, since each database assigns its own."""
        with open_temporary_database(file, load) as database:
            data = load_dataset(database, reference=train)
            file_keys = read_user_keys(database)
        aligned_keys = {
            key: key_by_user_id.setdefault(user_id, _UNUSED_KEY_OFFSET + len(key_by_user_id))
            for user_id, key in file_keys.items()
        }
        anonymous_key = -_UNUSED_KEY_OFFSET
        user_keys = [aligned_keys.get(key, anonymous_key) for key in data.user_keys.tolist()]
        return replace(data, user_keys=np.array(user_keys))

    cases = build_cases(
        task,
        train,
        load_aligned_dataset(test_file),
        np.random.default_rng(seed),
        fold_in_new_users=False,
        negatives=load_aligned_dataset(negatives_file) if negatives_file else None,
        catalogue=select_representatives(items),
        seen=seen,
    )
    return Split(task, train, cases, items)


def split_event_file(
    task: Task, file: Path, load: Importer, seed: int, seen: SeenPolicy = "auto"
) -> Split:
    with open_temporary_database(file, load) as database:
        data = load_dataset(database)
        items = read_all_items(database)
    rng = np.random.default_rng(seed)
    train, test = split_test_data(_select_training_events(data, task), task, rng)
    products = select_representatives(items)
    cases = build_cases(
        task, train, test, rng, fold_in_new_users=True, catalogue=products, seen=seen
    )
    return Split(task, train, cases, items)


def evaluate_split(
    fitters: Sequence[Fitter], split: Split, k: int
) -> tuple[dict[str, float], Holdout | None]:
    """Return the metrics at `k`, and the holdout of the first of `fitters`.

    `fitters` has one entry for each task of `split.select_serving_tasks`.
    """
    task_spec = TASKS[split.task]
    if not len(split.cases) or not len(split.train):
        suffix = " on an item that is new to its user" if split.cases.has_only_new_targets else ""
        raise InvalidTrainingRequestError(
            f"no test cases: the test events do not include {task_spec.required_events}{suffix}"
        )
    start_time = time.perf_counter()
    pipelines, holdouts = zip(
        *(fitter.fit_pipeline(split.train) for fitter in fitters), strict=True
    )
    train_seconds = time.perf_counter() - start_time
    catalogue = Catalogue()
    catalogue.update_items(split.catalogue)
    tasks: list[str] = [fitter.task for fitter in fitters]
    recommender = Recommender(None, dict(zip(tasks, pipelines, strict=True)), catalogue)
    metrics = task_spec.evaluate(recommender, split.cases, k)
    summary = {
        **metrics.means,
        "cases": len(metrics.per_case),
        "train_seconds": round(train_seconds, 2),
        "peak_memory_mb": _get_peak_memory_mb(),
    }
    return summary, holdouts[0]


@contextmanager
def open_temporary_database(file: Path, load: Importer) -> Iterator[Database]:
    """Import `file` into a temporary database, so that it is read exactly as the service would."""
    with TemporaryDirectory() as directory:
        database = open_database(f"sqlite:///{directory}/log.db")
        try:
            load(database, file)
            yield database
        finally:
            database.engine.dispose()


def _select_training_events(data: Dataset, task: Task) -> Dataset:
    if not has_examples(data, task):
        raise InvalidTrainingRequestError(
            f"no training data: the events do not include {TASKS[task].required_events}"
        )
    return TASKS[task].select_training_events(data)


def _get_peak_memory_mb() -> int:
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit // 2**20
