"""The report's plain-language labels and number formats."""

from domain.timestamps import to_datetime
from training.backtest import BacktestSplit


def get_case_noun(split: BacktestSplit) -> str:
    """Return the noun for one test case of `split`."""
    return "visit" if split.task == "session" else "customer"


def get_method_labels(split: BacktestSplit) -> dict[str, str]:
    return {
        "auto": "Nextpick",
        "bestsellers": "Bestsellers",
        "buy_again": "Recently viewed" if split.task == "session" else "Buy again",
        "item_knn": "Others also picked",
    }


def get_group_labels(split: BacktestSplit) -> dict[str, str]:
    if split.task == "session":
        return {"light": "Short visits", "heavy": "Long visits"}
    return {"new": "New", "light": "Occasional", "heavy": "Regular"}


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_percent(share: float) -> str:
    """Format `share` as a percentage that is never rounded to 0% or 100%."""
    if 0 < share < 0.01:
        return "<1%"
    return ">99%" if 0.99 < share < 1 else f"{share:,.0%}"


def format_amount(value: float) -> str:
    return f"{value:,.{0 if value >= 20 else 1}f}"


def format_lift(lift: float) -> str:
    return f"{round(100 * lift):+,}%".replace("-", "−").replace("+0%", "0%")


def format_duration(seconds: float) -> str:
    return "under 1 s" if seconds < 1 else f"{seconds:,.0f} s"


def format_timestamp(microseconds: int) -> str:
    return f"{format_date(microseconds)}, {to_datetime(microseconds).time().isoformat()} UTC"


def format_date(microseconds: int) -> str:
    time = to_datetime(int(microseconds))
    return f"{time.day} {time:%b %Y}"
