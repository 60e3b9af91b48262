"""One attribute of every item, dictionary-encoded for vectorised comparisons."""

from collections.abc import Sequence

import numpy as np

from domain.arrays import BoolArray, IntArray
from domain.attributes import parse_number, parse_seconds

NO_VALUE = 0  # the code of an item that lacks the attribute

# Estimates of memory use, which decide when a column is rebuilt.
_BYTES_PER_CODE = 150
_BYTES_PER_ROW = 16
_MIN_GROWTH_BYTES = 2**16


def normalise_values(value: object) -> list[str]:
    """Return the elements of the attribute `value` as case-folded text. 2.0 becomes "2"."""
    if value is None:
        return []
    elements = (
        int(element) if isinstance(element, float) and element.is_integer() else element
        for element in (value if isinstance(value, list) else [value])
    )
    return [text for element in elements if (text := str(element).strip().casefold())]


class Column:
    """Each distinct value has a code, so it is compared once however many items have it."""

    def __init__(self, values: Sequence[object]) -> None:
        self.code_by_text = {"": NO_VALUE}
        self.numbers = np.array([np.nan])  # by code; NaN if the value is not a number
        self.times = np.array([np.nan])  # by code, in Unix seconds
        self.codes_by_row: list[tuple[int, ...]] = []
        self.first_codes: IntArray = np.empty(0, np.int64)  # by row
        # The remaining codes of the rows that have several, in coordinate format.
        self._extra_rows: IntArray = np.empty(0, np.int64)
        self._extra_codes: IntArray = np.empty(0, np.int64)
        self._code_bytes = 0
        self.update_rows(len(values), range(len(values)), values)
        self._max_code_bytes = (
            2 * self._code_bytes + _BYTES_PER_ROW * len(values) + _MIN_GROWTH_BYTES
        )

    @property
    def needs_rebuild(self) -> bool:
        """`update_rows` frees no codes. Rebuilding when they have doubled amortises the cost."""
        return self._code_bytes > self._max_code_bytes

    def update_rows(self, row_count: int, rows: Sequence[int], values: Sequence[object]) -> None:
        """Grow the column to `row_count` rows, and set `rows` to `values`."""
        codes_by_row = self.codes_by_row
        code_by_text = self.code_by_text
        codes_by_row += [()] * (row_count - len(codes_by_row))
        new_texts: list[str] = []
        for row, value in zip(rows, values, strict=True):
            texts = dict.fromkeys(normalise_values(value))
            new_texts += (text for text in texts if text not in code_by_text)
            codes_by_row[row] = tuple(
                code_by_text.setdefault(text, len(code_by_text)) for text in texts
            )
        self._code_bytes += sum(map(len, new_texts)) + _BYTES_PER_CODE * len(new_texts)
        self.numbers = np.append(self.numbers, np.array([*map(parse_number, new_texts)], float))
        self.times = np.append(self.times, np.array([*map(parse_seconds, new_texts)], float))

        self.first_codes = np.pad(self.first_codes, (0, row_count - len(self.first_codes)))
        self.first_codes[list(rows)] = [next(iter(codes_by_row[row]), NO_VALUE) for row in rows]
        extra_pairs = [(row, code) for row in rows for code in codes_by_row[row][1:]]
        extra_rows, extra_codes = np.array(extra_pairs, np.int64).reshape(-1, 2).T
        is_unchanged = ~np.isin(self._extra_rows, rows)
        self._extra_rows = np.append(self._extra_rows[is_unchanged], extra_rows)
        self._extra_codes = np.append(self._extra_codes[is_unchanged], extra_codes)

    def match_rows(self, code_mask: BoolArray) -> BoolArray:
        """Return a mask of the rows that have any code in `code_mask`."""
        row_mask: BoolArray = code_mask[self.first_codes]
        row_mask[self._extra_rows[code_mask[self._extra_codes]]] = True
        return row_mask
