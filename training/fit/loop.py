"""The training loop, which all gradient-based models share."""

import math
from collections.abc import Callable

import numpy as np
import torch

from models.base.scorer import LoopConfig, Trainable
from training.fit.errors import BrokenModelError

_EPOCHS_PER_DECAY = 3


def train_model(
    model: Trainable,
    rng: np.random.Generator,
    epochs: int,
    report_progress: Callable[[float], None],
    compute_validation_score: Callable[[], float] | None = None,
) -> int:
    """Train for `epochs`, or until the validation score stops improving; return the best epoch.

    `report_progress` receives the fractional number of completed epochs.
    """
    config = model.config
    optimizer = torch.optim.Adam(model.parameters(), weight_decay=config.weight_decay, fused=True)
    best_score = -math.inf
    best_epoch_count = epochs
    for epoch in range(epochs):
        model.train()
        examples = rng.permutation(model.start_epoch(epoch, rng))
        step_count = config.compute_step_count(len(examples))
        for step in range(step_count):
            learning_rate = compute_learning_rate(config, epoch + step / step_count)
            optimizer.param_groups[0]["lr"] = learning_rate
            loss = model.compute_loss(examples[step::step_count], rng)
            _require_finite(loss)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            report_progress(epoch + (step + 1) / step_count)
        _require_finite(*model.parameters())
        if compute_validation_score is None:
            continue
        _prepare_for_inference(model)
        if (score := compute_validation_score()) >= best_score:
            best_score = score
            best_epoch_count = epoch + 1
        elif epoch + 1 - best_epoch_count >= config.early_stopping_epochs:
            break
    if compute_validation_score is None:  # otherwise the last validation has prepared it
        _prepare_for_inference(model)
    return best_epoch_count


def compute_learning_rate(config: LoopConfig, completed_epochs: float) -> float:
    if config.schedule == "linear":
        return config.learning_rate * (1 - completed_epochs / config.epochs)
    return config.learning_rate * math.pow(config.decay, completed_epochs // _EPOCHS_PER_DECAY)


def _prepare_for_inference(model: Trainable) -> None:
    model.eval()
    model.refresh_serving_state()
    _require_finite(*model.buffers())


def _require_finite(*tensors: torch.Tensor) -> None:
    if not all(tensor.isfinite().all() for tensor in tensors):
        raise BrokenModelError("training diverged: lower learning_rate")
