import pytest

from app.errors import InvalidOptionError, OverloadedError
from app.serving.options import MAX_RESPONSE_BYTES
from app.serving.response_size import SizeBudget


def test_exhausted_batch_budget_rejects_only_large_lists():
    budget = SizeBudget()
    with pytest.raises(InvalidOptionError):
        budget.consume_bytes(1, 101, max_list_bytes=100)
    for _ in range(2):
        budget.consume_bytes(MAX_RESPONSE_BYTES, MAX_RESPONSE_BYTES, MAX_RESPONSE_BYTES)
    budget.consume_bytes(1000, 1000, MAX_RESPONSE_BYTES)
    with pytest.raises(OverloadedError):
        budget.consume_bytes(10**6, 10**6, MAX_RESPONSE_BYTES)
