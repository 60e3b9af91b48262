"""Time part of an epoch on RecBole's defaults, and print the extrapolated epoch as JSON.

It runs in RecBole's environment. The arguments are the model's name and a directory `log` that
contains `log.inter`.
"""

import json
import sys
import time
from itertools import islice
from pathlib import Path

from recbole.config import Config
from recbole.data import create_dataset, data_preparation
from recbole.utils import get_model, get_trainer, init_seed

WARM_UP_STEP_COUNT = 2
TIMED_STEP_COUNT = 12


def build_config(model_name: str, directory: Path) -> Config:
    with (directory / "log.inter").open() as file:
        columns = [field.partition(":")[0] for field in file.readline().split()]
    settings = {
        "data_path": str(directory.parent),
        "load_col": {"inter": columns},
        # Train on every event, as Nextpick's timed epoch does.
        "eval_args": {"split": {"RS": [1, 0, 0]}, "group_by": "none"},
    }
    if "timestamp" in columns:  # Sessions are ordered, and use a softmax over all items.
        settings["eval_args"]["order"] = "TO"
        settings["train_neg_sample_args"] = None
    return Config(model_name, "log", config_dict=settings)


def main() -> None:
    model_name, directory = sys.argv[1:]
    del sys.argv[1:]  # RecBole would read them as settings.
    config = build_config(model_name, Path(directory))
    init_seed(config["seed"], config["reproducibility"])
    loader = data_preparation(config, create_dataset(config))[0]
    model = get_model(model_name)(config, loader.dataset)
    trainer = get_trainer(config["MODEL_TYPE"], model_name)(config, model)
    batches = iter(loader)
    trainer._train_epoch(islice(batches, WARM_UP_STEP_COUNT), 0)
    start_time = time.perf_counter()
    trainer._train_epoch(islice(batches, TIMED_STEP_COUNT), 0)
    timing = {
        "seconds": (time.perf_counter() - start_time) / TIMED_STEP_COUNT * len(loader),
        "batch_size": config["train_batch_size"],
        "example_count": len(loader.dataset),
    }
    print(json.dumps(timing))


if __name__ == "__main__":
    main()
