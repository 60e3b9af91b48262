"""TF-IDF cosine similarity of items' attributes, for cold-start items that have no events."""

import math
import re
from array import array
from collections import Counter
from collections.abc import Sequence

import numpy as np
from scipy.sparse import csc_array, csr_array, vstack

from domain.arrays import Array, IntArray
from domain.attributes import Attributes, parse_number
from engine.catalogue.columns import normalise_values

_WORD = re.compile(r"[^\W_]{2,}")
_MAX_LABEL_LENGTH = 60
_MAX_TOKENISED_LENGTH = 500
_MAX_TERMS_PER_ITEM = 120
_SAMPLE_SIZE = 5_000  # items from which document frequencies are estimated
_MAX_INDEXED_ITEMS = 200_000  # the latest items, so that the first search takes only seconds


def extract_terms(attributes: Attributes) -> list[str]:
    """Return a term for each short value, each word, and each number's order of magnitude."""
    terms = []
    for name, value in attributes.items():
        for text in normalise_values(value):
            if (number := parse_number(text)) is not None:
                _, exponent = math.frexp(number)
                terms.append(f"{name.casefold()}~{exponent}")
            elif not text.startswith("http"):
                if len(text) <= _MAX_LABEL_LENGTH:
                    terms.append(f"{name.casefold()}={text}")
                words = _WORD.findall(text, 0, _MAX_TOKENISED_LENGTH)
                terms += (word.removesuffix("s") for word in words)
    return list(dict.fromkeys(terms))[:_MAX_TERMS_PER_ITEM]


class TfIdf:
    """Vectorises catalogue rows, with binary term frequencies."""

    def __init__(self, attributes: Sequence[Attributes]) -> None:
        self._attributes = attributes  # shared with the catalogue, which mutates it
        self._document_frequencies = Counter[str]()
        self._sample_size = 0
        self._change_count = 0  # since the sample was drawn
        self._full_index: InvertedIndex | None = None

    @property
    def _is_sample_stale(self) -> bool:
        return self._change_count > len(self._attributes) / 10

    @property
    def full_index(self) -> InvertedIndex:
        """The index of the latest rows that have attributes. It is built on first use."""
        if self._full_index is None:
            rows = [row for row, attributes in enumerate(self._attributes) if attributes]
            self._full_index = self.build_index(rows[-_MAX_INDEXED_ITEMS:])
        return self._full_index

    def update_rows(self, rows: Sequence[int]) -> None:
        """Record that the attributes of `rows` have changed."""
        self._change_count += len(rows)
        if self._is_sample_stale:
            self._full_index = None
        elif rows and self._full_index is not None:
            self._full_index.add_rows(rows)

    def build_index(self, rows: Sequence[int]) -> InvertedIndex:
        if self._is_sample_stale or not self._sample_size:
            documents = [attributes for attributes in self._attributes if attributes]
            sample = documents[:: 1 + len(documents) // _SAMPLE_SIZE]
            self._document_frequencies = Counter(
                term for attributes in sample for term in extract_terms(attributes)
            )
            self._sample_size = len(sample)
            self._change_count = 0
        return InvertedIndex(self, rows)

    def compute_vector(self, row: int) -> dict[str, float]:
        """Return the weight of each term of `row`, normalised to unit length."""
        terms = extract_terms(self._attributes[row])
        smoothed_size = self._sample_size + 2
        weights = [
            math.log(smoothed_size / (1 + max(self._document_frequencies[term], 1))) + 0.1
            for term in terms
        ]
        norm = math.hypot(*weights)
        return {term: weight / norm for term, weight in zip(terms, weights, strict=True)}


class InvertedIndex:
    """The TF-IDF vectors of catalogue rows, as sparse matrices with one column for each term."""

    def __init__(self, tf_idf: TfIdf, rows: Sequence[int]) -> None:
        self.rows: IntArray = np.array(rows, np.int64)  # -1 for an entry that a later one replaces
        self._tf_idf = tf_idf
        self._column_by_term: dict[str, int] = {}
        # Added rows go into a second segment, so that an update does not copy the first.
        self._segments = [self._build_matrix(rows)]

    def add_rows(self, rows: Sequence[int]) -> None:
        """Append an entry for each of `rows`, and invalidate their earlier entries."""
        rows = list(dict.fromkeys(rows))
        self.rows = np.append(np.where(np.isin(self.rows, rows), -1, self.rows), rows)
        matrix = self._build_matrix(rows)
        for segment in self._segments:
            # SciPy's stubs reject every call of `resize`.
            segment.resize((segment.shape[0], matrix.shape[1]))  # type: ignore[arg-type]
        self._segments[1:] = [vstack([*self._segments[1:], matrix], format="csc")]

    def compute_cosines(self, row: int) -> Array:
        """Return the cosine similarity of `row` with each entry of `rows`."""
        weight_by_column = {
            self._column_by_term[term]: weight
            for term, weight in self._tf_idf.compute_vector(row).items()
            if term in self._column_by_term
        }
        columns = np.fromiter(weight_by_column, np.int32)
        weights = np.fromiter(weight_by_column.values(), np.float32)
        return np.concatenate([segment[:, columns] @ weights for segment in self._segments])

    def _build_matrix(self, rows: Sequence[int]) -> csc_array:
        column_by_term = self._column_by_term
        weights = array("f")
        columns = array("i")
        offsets = array("i", [0])
        for vector in map(self._tf_idf.compute_vector, rows):
            weights.extend(vector.values())
            columns.extend(column_by_term.setdefault(term, len(column_by_term)) for term in vector)
            offsets.append(len(columns))
        arrays = (np.asarray(weights), np.asarray(columns), np.asarray(offsets))
        return csr_array(arrays, shape=(len(rows), len(column_by_term))).tocsc()
