"""Each table's data set, loaded and split as in `nextpick evaluate`."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.protocols import PUBLISHED_SEEN_POLICIES
from models.registry import Task
from storage.database import Database
from storage.importing.attributes import import_attributes
from storage.importing.events import import_events
from storage.repositories.catalogue import read_all_items
from training.evaluate import Importer, Split, load_given_split, open_temporary_database
from training.evaluation.tasks import build_cases
from training.loading import load_dataset

_ATTRIBUTE_FILES = {
    "ml-100k": {"items": "u.item", "users": "u.user"},
    "book-crossing": {"items": "BX-Books.csv.gz", "users": "BX-Users.csv.gz"},
}
_MIN_RATINGS_PER_USER = 5  # In a leave-one-out split.
_THINNED_RATING_COUNT = round(0.03 * 943 * 1682)  # A density of 3% in MovieLens 100K's matrix.


@cache
def load_split(root: Path, dataset: str, task: Task) -> Split:
    """Return the split of `dataset`: a directory in `root`, optionally followed by " thinned"."""
    name, _, variant = dataset.partition(" ")
    directory = root / name
    is_movielens = name == "ml-100k"
    importer = _create_importer(directory, task)
    if task == "rank":
        file_name = "u.data" if is_movielens else "BX-Ratings.csv.gz"
        return _split_leave_one_out(directory / file_name, importer)
    if variant:
        importer = _create_thinning_importer(importer)
    train_file = directory / ("u1.base" if is_movielens else "train.csv.gz")
    test_file = directory / ("u1.test" if is_movielens else "test.csv.gz")
    seen = PUBLISHED_SEEN_POLICIES.get(task, "auto")
    return load_given_split(task, train_file, test_file, importer, seen=seen)


def _create_importer(directory: Path, task: Task) -> Importer:
    """Follow the papers: ranking tasks treat any rating as positive, and holdouts are random."""
    ignored_fields = {"timestamp": ""} if task != "rank" else {}
    ignored_fields |= {"rating": ""} if task != "predict" else {}

    def import_file(database: Database, file: Path) -> None:
        import_events(database, [file], ignored_fields)
        for kind, name in _ATTRIBUTE_FILES.get(directory.name, {}).items():
            import_attributes(database, kind, [directory / name], {})

    return import_file


def _create_thinning_importer(importer: Importer) -> Importer:
    """Wrap `importer` so that it loads a random sample of MovieLens 100K's training file."""

    def import_file(database: Database, file: Path) -> None:
        if file.suffix == ".base":
            rows = np.random.default_rng(0).permutation(file.read_text().splitlines())
            file = Path(database.engine.url.database).with_name("thinned")
            file.write_text("\n".join(rows[:_THINNED_RATING_COUNT]))
        importer(database, file)

    return import_file


def _split_leave_one_out(file: Path, importer: Importer) -> Split:
    """Hold out each user's latest item, or a random one without timestamps, with 99 negatives."""
    with open_temporary_database(file, importer) as database:
        data = load_dataset(database)
        items = read_all_items(database)
    data = data.select_events(np.bincount(data.user)[data.user] >= _MIN_RATINGS_PER_USER)
    rng = np.random.default_rng(0)
    order = np.lexsort((rng.random(len(data)), data.time, data.user))
    is_test = np.zeros(len(data), dtype=bool)
    is_test[order[np.cumsum(np.bincount(data.user)) - 1]] = True
    train = data.select_events(~is_test)
    test = data.select_events(is_test)
    # Without timestamps, the early-stopping holdout samples every user, as the test set does.
    train = replace(train, time=np.zeros_like(train.time))
    item_ids = (item.item_id for item in items)
    cases = build_cases("rank", train, test, rng, fold_in_new_users=False, catalogue=item_ids)
    return Split("rank", train, cases, items)
