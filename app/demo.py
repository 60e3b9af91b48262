"""Generates the data of a fictional tea, coffee and kitchen shop, for trying Nextpick."""

import csv
import random
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

# Names and prices. Each interest has a category of consumables, followed by one of equipment.
_PRODUCTS_BY_CATEGORY = {
    "Tea": (
        "Sencha Green Tea 8.5, Assam Black Tea 6.9, Milk Oolong 11.5, Earl Grey 6.5, "
        "Jasmine Pearls 12.9, Darjeeling First Flush 14.5, Rooibos 5.5, Chamomile Flowers 4.9, "
        "Ceremonial Matcha 24, Masala Chai 7.5, Peppermint Leaves 4.5, Genmaicha 7.9"
    ),
    "Teaware": (
        "Glass Teapot 29, Cast Iron Teapot 54, Bamboo Whisk 14, Matcha Bowl 22, Tea Strainer 7, "
        "Porcelain Gaiwan 19, Tea Caddy 12, Tea Cosy 16, Temperature Kettle 69, Tea Tray 35"
    ),
    "Coffee": (
        "Espresso Blend 11, Ethiopia Yirgacheffe 14.5, Colombia Huila 12.5, Kenya AA 15, "
        "Sumatra Dark Roast 12, Brazil Santos 9.9, Swiss Water Decaf 11.5, Paper Filters 4.5, "
        "Cold Brew Grind 10.5, Barista Oat Milk 2.6, Descaling Powder 6, Vanilla Syrup 7"
    ),
    "Coffee gear": (
        "Burr Grinder 89, French Press 32, Pour Over Dripper 24, Gooseneck Kettle 59, Moka Pot 28, "
        "Milk Frother 19, Coffee Scale 39, Espresso Cups 18, Travel Mug 22, Bean Canister 21"
    ),
    "Baking": (
        "Strong Bread Flour 3.2, Rye Flour 3.6, Dried Yeast 2.1, Vanilla Pods 8.9, Cacao Nibs 4.8, "
        "Dark Chocolate Chips 5.2, Baking Paper 3, Ground Almonds 6.4, Muscovado Sugar 2.9, "
        "Ceylon Cinnamon 4.2, Maple Syrup 7.8, Sea Salt Flakes 3.9"
    ),
    "Bakeware": (
        "Proving Basket 17, Dutch Oven 95, Dough Scraper 6, Loaf Tin 13, Rolling Pin 15, "
        "Muffin Tray 14, Springform Tin 18, Cooling Rack 11, Mixing Bowl 20, Bread Knife 34"
    ),
    "Asian pantry": (
        "Light Soy Sauce 3.4, White Miso 5.6, Sushi Rice 4.9, Nori Sheets 3.8, Chilli Crisp 6.5, "
        "Dark Sesame Oil 4.7, Rice Vinegar 2.9, Udon Noodles 2.8, Gochujang 5.2, Fish Sauce 3.3, "
        "Coconut Milk 1.9, Sichuan Pepper 4.4"
    ),
    "Wok and steam": (
        "Carbon Steel Wok 45, Bamboo Steamer 19, Rice Cooker 79, Chopstick Set 12, Ramen Bowl 16, "
        "Chinese Cleaver 42, Sushi Mat 5, Wok Spatula 11, Granite Mortar 31, Ginger Grater 9"
    ),
    "Italian pantry": (
        "Olive Oil 12.9, Aged Balsamic 15.5, Bronze Cut Rigatoni 3.1, San Marzano Tomatoes 2.7, "
        "Carnaroli Rice 4.6, Pizza Flour 3.3, Basil Pesto 4.4, Dried Porcini 8.2, Capers 3.5, "
        "Anchovy Fillets 5.9, Oregano 3, Durum Semolina 2.8"
    ),
    "Pasta and pizza": (
        "Pasta Machine 64, Pizza Stone 38, Pizza Peel 26, Ravioli Stamp 8, Cheese Grater 14, "
        "Garlic Press 13, Steel Colander 21, Pepper Mill 29, Oil Cruet 15, Pasta Bowls 36"
    ),
}
_EVENT_HEADER = (
    "user_id",
    "session_id",
    "item_id",
    "type",
    "timestamp",
    "rating",
    "price",
    "order_id",
)
_USER_HEADER = ("user_id", "newsletter", "age")
_NEWSLETTERS = ("tea", "coffee", "baking", "asian", "italian")  # one for each interest
_ACTIVE_CUSTOMER_COUNT = 500
_COLD_START_CUSTOMER_COUNT = 5
_DAY_COUNT = 120


class DemoFiles(NamedTuple):
    events: Path
    items: Path
    users: Path


class _Product(NamedTuple):
    item_id: str
    name: str
    category: str
    price: float


class _Interest(NamedTuple):
    consumables: list[_Product]
    equipment: list[_Product]


def _parse_products(category: str) -> list[_Product]:
    entries = (entry.rpartition(" ") for entry in _PRODUCTS_BY_CATEGORY[category].split(", "))
    return [
        _Product(name.lower().replace(" ", "-"), name, category, float(price))
        for name, _, price in entries
    ]


_CATEGORIES = [_parse_products(category) for category in _PRODUCTS_BY_CATEGORY]
_INTERESTS = list(map(_Interest, _CATEGORIES[::2], _CATEGORIES[1::2], strict=True))


class _Customer:
    """A customer with a primary and a secondary interest, who repurchases two staples."""

    def __init__(self, number: int, rng: random.Random) -> None:
        self._user_id = f"customer-{number}"
        self._rng = rng
        interest_index = (number - 1) % len(_INTERESTS)
        self._interests = [_INTERESTS[interest_index], rng.choice(_INTERESTS)]
        self._staples = rng.sample(_INTERESTS[interest_index].consumables, 2)
        self._owned_equipment: set[_Product] = set()
        self._rating_bias = rng.gauss(0, 0.6)
        # Most customers subscribe to the newsletter of their primary interest.
        is_typical = rng.random() < 0.85
        newsletter = _NEWSLETTERS[interest_index] if is_typical else rng.choice(_NEWSLETTERS)
        self.user_row = (self._user_id, newsletter, rng.randint(18, 80))

    def generate_session(self, session_id: str, time: datetime) -> Iterator[Sequence[object]]:
        """Yield the rows of one session that starts at `time`, in the order of _EVENT_HEADER."""
        rng = self._rng
        viewed = self._sample_viewed_products()
        basket = [
            product
            for product in viewed
            if rng.random() < (0.7 if product in self._staples else 0.15)
        ]
        events = [
            *((product, "view", None) for product in viewed),
            *((product, "purchase", None) for product in basket),
            *(
                (product, "rating", self._sample_rating(product))
                for product in basket
                if rng.random() < 0.6
            ),
        ]
        for product, event_type, rating in events:
            time += timedelta(seconds=rng.randint(10, 120))
            order_id = f"order-{session_id}" if event_type == "purchase" else None
            yield (
                self._user_id,
                session_id,
                product.item_id,
                event_type,
                time.isoformat(),
                rating,
                product.price,
                order_id,
            )

    def _sample_rating(self, product: _Product) -> int:
        quality = random.Random(product.item_id).gauss(3.9, 0.8)
        return min(5, max(1, round(self._rng.gauss(quality + self._rating_bias, 0.5))))

    def _sample_viewed_products(self) -> list[_Product]:
        rng = self._rng
        consumables, equipment = rng.choices(self._interests, weights=[3, 1])[0]
        products = consumables + equipment
        candidates = [product for product in products if product not in self._owned_equipment]
        staples = [
            product for product in self._staples if product in consumables and rng.random() < 0.6
        ]
        weights = [1 / (3 + products.index(product) % len(consumables)) for product in candidates]
        sampled = rng.choices(candidates, weights, k=rng.randint(1, 4))
        viewed = list(dict.fromkeys(staples + sampled))
        self._owned_equipment.update(product for product in viewed if product in equipment)
        return viewed


def write_demo_files(output_directory: Path) -> DemoFiles:
    """Write the demo's CSV files to `output_directory`.

    The seed is fixed, and the events end today. The last customers have only attributes.
    """
    rng = random.Random(0)
    today = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
    customer_count = _ACTIVE_CUSTOMER_COUNT + _COLD_START_CUSTOMER_COUNT
    customers = [_Customer(number, rng) for number in range(1, customer_count + 1)]
    events: list[Sequence[object]] = []
    for number, customer in enumerate(customers[:_ACTIVE_CUSTOMER_COUNT], 1):
        day_offsets = sorted(rng.sample(range(-_DAY_COUNT, 0), rng.randint(1, 6)))
        for session_number, day_offset in enumerate(day_offsets, 1):
            start_time = today + timedelta(days=day_offset, minutes=rng.randint(7 * 60, 22 * 60))
            events += customer.generate_session(f"visit-{number}-{session_number}", start_time)
    products = (product for category in _CATEGORIES for product in category)
    users = (customer.user_row for customer in customers)
    return DemoFiles(
        events=_write_csv(output_directory / "events.csv", _EVENT_HEADER, events),
        items=_write_csv(output_directory / "items.csv", _Product._fields, products),
        users=_write_csv(output_directory / "users.csv", _USER_HEADER, users),
    )


def _write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> Path:
    with path.open("w", newline="") as stream:
        csv.writer(stream).writerows([header, *rows])
    return path
