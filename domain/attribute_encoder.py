"""Categorical encoding of attributes: an index for each value, such as genre=comedy."""

import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from domain.arrays import IntArray
from domain.attributes import Attributes, normalise_attribute_name, parse_number

PADDING_INDEX = 0
_MAX_VOCABULARY_SIZE = 20_000
_MAX_VALUES_PER_ROW = 64
_MAX_CATEGORICAL_NUMBERS = 32  # an attribute with more distinct numbers is binned into deciles
_POSTCODE_NAME = re.compile(r"zip(code)?$|post(al)?code$")


@dataclass(frozen=True)
class AttributeEncoder:
    """Maps attributes to vocabulary indices. Its fields are JSON-serializable."""

    vocabulary: Sequence[Sequence[str]] = ()  # (name, value) pairs, indexed from 1
    bin_edges: Mapping[str, Sequence[float]] = field(default_factory=dict)  # by attribute name

    @classmethod
    def from_rows(cls, rows: Sequence[Attributes]) -> AttributeEncoder:
        """Build the vocabulary of the values that several `rows` share, most frequent first.

        A unique value, such as a title, carries no more information than the id.
        """
        numbers = defaultdict(list)
        for row in rows:
            for name, value in _iterate_values(row):
                if isinstance(value, float):
                    numbers[name].append(value)
        bin_edges = {
            name: np.unique(np.quantile(values, np.arange(1, 10) / 10)).tolist()
            for name, values in numbers.items()
            if len(set(values)) > _MAX_CATEGORICAL_NUMBERS
        }
        counts = Counter(token for row in rows for token in _tokenise_row(row, bin_edges))
        shared = sorted((-count, token) for token, count in counts.items() if count > 1)
        return cls([token for _, token in shared[:_MAX_VOCABULARY_SIZE]], bin_edges)

    @classmethod
    def from_manifest(cls, manifest: Mapping[str, Any]) -> AttributeEncoder:
        """Restore an encoder from `manifest`, the result of `to_manifest`."""
        return cls(manifest["traits"], manifest["cuts"])

    def to_manifest(self) -> dict[str, Any]:
        """Return the encoder under the keys of the stored model format."""
        return {"traits": self.vocabulary, "cuts": self.bin_edges}

    def __len__(self) -> int:
        return len(self.vocabulary)

    def encode_rows(self, rows: Sequence[Attributes]) -> IntArray:
        """Return the ascending indices of the known values in `rows`, padded: [len(rows), T]."""
        if not self.vocabulary:
            return np.empty((len(rows), 0), dtype=np.int64)
        row_indices = []
        for row in rows:
            known_indices = filter(None, map(self._indices.get, _tokenise_row(row, self.bin_edges)))
            row_indices.append(sorted(known_indices)[:_MAX_VALUES_PER_ROW])
        encoded = np.full((len(rows), max(map(len, row_indices), default=0)), PADDING_INDEX)
        for row_index, indices in enumerate(row_indices):
            encoded[row_index, : len(indices)] = indices
        return encoded

    def get_value_indices(self, name: str) -> list[int]:
        """Return the indices of the values of the attribute `name`, most frequent first."""
        name = normalise_attribute_name(name)
        return [index for (token_name, _), index in self._indices.items() if token_name == name]

    @cached_property
    def _indices(self) -> dict[tuple[str, str], int]:
        return {(name, value): index for index, (name, value) in enumerate(self.vocabulary, 1)}


def _tokenise_row(
    row: Attributes, bin_edges: Mapping[str, Sequence[float]]
) -> set[tuple[str, str]]:
    """Return the (name, value) pairs of `row`, with numbers binned by `bin_edges`."""
    return {
        (name, f"tenth {bisect_right(bin_edges[name], value)}")  # stored models have this text
        if name in bin_edges and isinstance(value, float)
        else (name, str(value))
        for name, value in _iterate_values(row)
    }


def _iterate_values(row: Attributes) -> Iterator[tuple[str, str | float]]:
    """Yield each normalised name and value in `row`. Numeric text is converted to a number."""
    for raw_name, raw_value in row.items():
        name = normalise_attribute_name(raw_name)
        for value in raw_value if isinstance(raw_value, list) else [raw_value]:
            text = str(value).strip().casefold()
            if _POSTCODE_NAME.search(name):  # the first character identifies the region
                yield name, text[:1]
            else:
                number = parse_number(text, decimal_only=True)
                yield name, text if number is None else number
