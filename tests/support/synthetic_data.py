"""Small, seeded data sets whose correct recommendations are known."""

from dataclasses import replace

import numpy as np

from domain.arrays import compute_offsets
from domain.attribute_encoder import AttributeEncoder
from domain.dataset import Dataset
from domain.feedback import Interpretation
from domain.histories import NO_TIME, Histories

CLUSTER_SIZE = 20  # Items 0..19 form the first cluster, and 20..39 the second.
START_TIMESTAMP = 1_700_006_400
SECONDS_PER_DAY = 86_400
GUEST_HEADER = "order_id,item_id,timestamp"

_CLUSTER_NAMES = ("tea", "pan")
_ORDER_ITEM_COUNT = 200
_CATEGORY_COUNT = 10


def make_dataset(histories, ratings=None, user_attributes=None, item_attributes=None):
    """Return a data set in which each of `histories` is one user's only session."""
    items = np.concatenate(histories).astype(np.int64)
    users = np.repeat(np.arange(len(histories)), [len(history) for history in histories])
    event_count = len(items)
    user_attributes = user_attributes or [{}] * len(histories)
    item_attributes = item_attributes or [{}] * (items.max() + 1)
    user_encoder = AttributeEncoder.from_rows(user_attributes)
    item_encoder = AttributeEncoder.from_rows(item_attributes)
    return Dataset(
        event=np.arange(1, event_count + 1),
        user=users,
        session=users,
        basket=users,
        order=np.zeros_like(items),
        item=items,
        type=np.zeros_like(items),
        time=np.full_like(items, NO_TIME),
        position=np.zeros(event_count),
        strength=np.ones(event_count, dtype=np.float32),
        confidence=np.ones(event_count, dtype=np.float32),
        rating=np.concatenate(ratings).astype(float) if ratings else np.full(event_count, np.nan),
        user_keys=np.arange(1, len(histories) + 1),
        item_ids=[f"i{index}" for index in range(len(item_attributes))],
        type_names=["view"],
        user_attributes=user_encoder.encode_rows(user_attributes),
        item_attributes=item_encoder.encode_rows(item_attributes),
        user_attribute_encoder=user_encoder,
        item_attribute_encoder=item_encoder,
        interpretation=Interpretation(),
        has_order=True,
    )


def make_histories(*histories, users=None, ratings=None, encoded_attributes=None):
    """Return a batch with one row for each list of item indices in `histories`."""
    items = np.array([item for history in histories for item in history], dtype=np.int64)
    offsets = compute_offsets(np.array([len(history) for history in histories], dtype=np.int64))
    batch = Histories.from_items(offsets, items)
    return replace(
        batch,
        user=np.array(users) if users else batch.user,
        rating=np.concatenate(ratings).astype(float) if ratings else batch.rating,
        user_attributes=batch.user_attributes if encoded_attributes is None else encoded_attributes,
    )


def make_clustered_histories(user_count=120):
    """Return runs of consecutive items, in cluster 0 for even users and 1 for odd users."""
    rng = np.random.default_rng(7)
    histories = []
    for user in range(user_count):
        offsets = (rng.integers(CLUSTER_SIZE) + np.arange(rng.integers(4, 9))) % CLUSTER_SIZE
        histories.append((offsets + CLUSTER_SIZE * (user % 2)).tolist())
    return histories


def make_cluster_attributes(user_count=120):
    """Return `make_dataset`'s arguments for attributes that identify each entity's cluster."""
    return {
        "user_attributes": [{"club": _CLUSTER_NAMES[user % 2]} for user in range(user_count)],
        "item_attributes": [
            {"category": name} for name in _CLUSTER_NAMES for _ in range(CLUSTER_SIZE)
        ],
    }


def make_clustered_ratings(user_count=120):
    """Return histories and their ratings: 4 or 5 in the user's cluster, and 1 or 2 outside it."""
    rng = np.random.default_rng(7)
    histories = [rng.permutation(2 * CLUSTER_SIZE)[:14] for _ in range(user_count)]
    ratings = [
        np.where(history // CLUSTER_SIZE == user % 2, 4, 1) + rng.integers(2, size=len(history))
        for user, history in enumerate(histories)
    ]
    return [history.tolist() for history in histories], [row.tolist() for row in ratings]


def generate_order_rows(kind, seed=0, user_count=400):
    """Return rows of (user, item, timestamp) over 180 days, with the structure that `kind` names.

    tastes: each user buys mostly from one category.
    shuffled: `tastes` with the item column permuted.
    popularity: all users sample one distribution, without replacement.
    repeats: each user repurchases three items, which are independent of other users' items.
    """
    rng = np.random.default_rng(seed)
    popularity = rng.lognormal(0, 1, _ORDER_ITEM_COUNT)
    rows = []
    for user in range(user_count):
        days = np.sort(rng.uniform(0, 180, rng.integers(2, 9))).repeat(2)
        if kind == "repeats":
            items = rng.choice(rng.choice(_ORDER_ITEM_COUNT, 3), len(days))
        else:
            is_preferred = _get_category_mask(user, _CATEGORY_COUNT)
            weights = popularity * (1 if kind == "popularity" else is_preferred + 0.005)
            items = rng.choice(
                len(weights), len(days), replace=kind != "popularity", p=weights / weights.sum()
            )
        timestamps = (START_TIMESTAMP + SECONDS_PER_DAY * days).astype(int)
        rows += zip([user] * len(days), items, timestamps, strict=True)
    rows = np.array(rows)
    if kind == "shuffled":
        rng.shuffle(rows[:, 1])
    return rows


def make_sorted_guest_orders(seed, order_count, category_count=1):
    """Return rows for `GUEST_HEADER`, with each order's lines sorted by SKU.

    An order's items share a category, so with `category_count=1` popularity is the only signal.
    """
    rng = np.random.default_rng(seed)
    popularity = rng.lognormal(0, 1, _ORDER_ITEM_COUNT)
    rows = []
    for order in range(order_count):
        weights = popularity * _get_category_mask(order, category_count)
        items = rng.choice(len(weights), rng.integers(2, 9), p=weights / weights.sum())
        timestamp = START_TIMESTAMP + 3_601 * order
        rows += [(order + 1, f"sku{item:03}", timestamp) for item in np.sort(items)]
    return rows


def write_event_csv(file, rows, header="user_id,item_id,timestamp"):
    file.write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]) + "\n")
    return file


def write_clustered_events(file, user_count=120):
    """Write `make_clustered_histories` to `file`, with a user's events one minute apart.

    The user ids are u0, u1, ..., and the item ids are tea0..tea19 and pan0..pan19.
    """
    rows = (
        (f"u{user}", _format_item_id(item), 1_700_000_000 + 3600 * user + 60 * position)
        for user, history in enumerate(make_clustered_histories(user_count))
        for position, item in enumerate(history)
    )
    return write_event_csv(file, rows)


def write_rating_dataset(output_directory, user_count=120):
    """Write `make_clustered_ratings` as ratings.csv, items.csv and users.csv.

    The ids are those of `write_clustered_events`. Twelve more users have only attributes.
    """
    histories, ratings = make_clustered_ratings(user_count)
    rating_rows = (
        (f"u{user}", _format_item_id(item), rating)
        for user, history in enumerate(histories)
        for item, rating in zip(history, ratings[user], strict=True)
    )
    item_rows = (
        (f"{name}{index}", name) for name in _CLUSTER_NAMES for index in range(CLUSTER_SIZE)
    )
    user_rows = ((f"u{user}", _CLUSTER_NAMES[user % 2]) for user in range(user_count + 12))
    write_event_csv(output_directory / "ratings.csv", rating_rows, "user_id,item_id,rating")
    write_event_csv(output_directory / "items.csv", item_rows, "id,category")
    write_event_csv(output_directory / "users.csv", user_rows, "id,club")


def _format_item_id(item):
    cluster, index = divmod(item, CLUSTER_SIZE)
    return f"{_CLUSTER_NAMES[cluster]}{index}"


def _get_category_mask(number, category_count):
    """Return a mask of the items in category `number`, modulo `category_count`."""
    return np.arange(_ORDER_ITEM_COUNT) % category_count == number % category_count
