"""One-year synthetic order logs for several kinds of shop, used by `benchmarks.repeats`."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from domain.timestamps import SECONDS_PER_DAY

_DAY_COUNT = 365
_START_TIMESTAMP = 1_700_006_400
_CATEGORY_SIZE = 25


class ShopProfile(NamedTuple):
    user_count: int
    item_count: int
    mean_repeat_orders: float  # A user's orders after the first.
    mean_order_lines: float
    repeat_probability: float  # The probability that a line is an item that the user has bought.
    seasonal_share: float  # The share of categories that sell for only a few months.
    cycle_days: float = 0  # The median time for which a purchased item lasts.
    guest_share: float = 0  # The share of orders without a user id.
    has_only_dates: bool = False  # The log has no time of day and no order ids.


SHOP_PROFILES = {
    "wholesale": ShopProfile(
        3000, 3000, 5, 20, repeat_probability=0.4, seasonal_share=0.5, guest_share=0.1
    ),
    "grocery": ShopProfile(
        8000,
        6000,
        5,
        6,
        repeat_probability=0.2,
        seasonal_share=0.15,
        cycle_days=14,
        has_only_dates=True,
    ),
    "pet-food": ShopProfile(
        3000, 400, 8, 2, repeat_probability=0.7, seasonal_share=0.05, cycle_days=40
    ),
    "boutique": ShopProfile(
        20000, 300, 0.4, 1.7, repeat_probability=0.25, seasonal_share=0.4, guest_share=0.05
    ),
}


def write_order_log(shop: ShopProfile, file: Path, seed: int) -> Path:
    rng = np.random.default_rng(seed)
    rows = ["user_id,item_id,timestamp,order_id,session_id"]
    for order, (user, day, items) in enumerate(_generate_orders(shop, rng)):
        time_of_day = 0 if shop.has_only_dates else int(day % 1 * SECONDS_PER_DAY)
        timestamp = _START_TIMESTAMP + SECONDS_PER_DAY * int(day) + time_of_day
        order_id = "" if shop.has_only_dates else order
        is_guest = rng.random() < shop.guest_share
        user_id = "" if is_guest else f"u{user}"
        session_id = order if is_guest else ""
        rows += [f"{user_id},i{item},{timestamp},{order_id},{session_id}" for item in items]
    file.write_text("\n".join(rows) + "\n")
    return file


def _sample_seasonality(shop: ShopProfile, rng: np.random.Generator) -> np.ndarray:
    """Return each item's demand multiplier on each day: [days, items]."""
    category_count = shop.item_count // _CATEGORY_SIZE
    peak_days = rng.uniform(0, _DAY_COUNT, category_count).repeat(_CATEGORY_SIZE)
    peak_days += rng.normal(0, 15, shop.item_count)
    is_seasonal = rng.random(category_count).repeat(_CATEGORY_SIZE) < shop.seasonal_share
    widths = np.where(is_seasonal, 40, 1e6)
    days = np.arange(_DAY_COUNT)[:, None]
    return np.exp(-0.5 * ((days - peak_days) / widths) ** 2) * (1 + 80 / widths)


def _generate_orders(
    shop: ShopProfile, rng: np.random.Generator
) -> Iterator[tuple[int, float, list[int]]]:
    """Yield each order's user, day and items.

    Users prefer a few categories. The probability of a repurchase rises with the frequency and
    recency of earlier purchases, and falls while the item lasts or is out of season.
    """
    category_count = shop.item_count // _CATEGORY_SIZE
    popularity = rng.lognormal(0, 1.3, shop.item_count)
    seasonality = _sample_seasonality(shop, rng)
    repeat_rates = rng.beta(1, 2, shop.item_count)
    cycle_days = shop.cycle_days * rng.lognormal(0, 0.5, shop.item_count)
    for user in range(shop.user_count):
        category_weights = 0.02 + rng.dirichlet(np.full(category_count, 4 / category_count))
        preferences = popularity * category_weights.repeat(_CATEGORY_SIZE)
        purchase_counts = np.zeros(shop.item_count)
        last_purchase_days = np.zeros(shop.item_count)
        order_count = 1 + rng.poisson(shop.mean_repeat_orders * rng.lognormal(-0.5))
        order_size_factor = rng.lognormal(-0.125, 0.5)
        for day in np.sort(rng.uniform(0, _DAY_COUNT, order_count)):
            demand = seasonality[int(day)]
            elapsed_days = day - last_purchase_days
            new_weights = preferences * demand
            repeat_weights = purchase_counts * repeat_rates * demand * np.exp(-elapsed_days / 200)
            repeat_weights *= 1 - np.exp(-((elapsed_days / (cycle_days + 1e-3)) ** 3))
            weights = (1 - shop.repeat_probability) * new_weights / new_weights.sum()
            weights += shop.repeat_probability * repeat_weights / (repeat_weights.sum() + 0.3)
            line_count = 1 + rng.poisson((shop.mean_order_lines - 1) * order_size_factor)
            items = np.unique(rng.choice(shop.item_count, line_count, p=weights / weights.sum()))
            purchase_counts[items] += 1
            last_purchase_days[items] = day
            yield user, day, rng.permutation(items).tolist()
