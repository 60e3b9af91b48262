"""Sparse-dense products on the fastest kernel common to CPU and CUDA, and the truncated SVD."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor
from torch.nn.functional import embedding_bag

type Csr = "csr_array[Any, tuple[int, int]]"

_COLUMN_BATCH_SIZE = 32  # A wider product exceeds the processor's cache.


class SparseMatrix:
    """A constant matrix that multiplies tensors, and caches its transpose for the backward pass."""

    def __init__(self, matrix: Csr, device: torch.device) -> None:
        self.matrix = matrix
        self.device = device

    def __matmul__(self, dense: Tensor) -> Tensor:
        product: Tensor = _Product.apply(dense, self)
        return product

    def multiply_rows(self, rows: Tensor, dense: Tensor) -> Tensor:
        """Return `(self @ dense)[rows]`. Only a small slice is worth its own transpose."""
        if 8 * len(rows) > self.matrix.shape[0]:
            return (self @ dense).index_select(0, rows)
        return SparseMatrix(self.matrix[rows.cpu().numpy()], self.device) @ dense

    @cached_property
    def transposed(self) -> SparseMatrix:
        return SparseMatrix(self.matrix.T.tocsr(), self.device)

    @cached_property
    def csr_tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        """The columns, row starts and values, on `device`."""
        return (
            torch.as_tensor(self.matrix.indices.astype(np.int32), device=self.device),
            torch.as_tensor(self.matrix.indptr[:-1].astype(np.int32), device=self.device),
            torch.as_tensor(self.matrix.data.astype(np.float32), device=self.device),
        )


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dense: Tensor, sparse: SparseMatrix) -> Tensor:
        ctx.sparse = sparse
        columns, starts, weights = sparse.csr_tensors
        # Detached, because embedding_bag takes a slow path if its table requires a gradient.
        table = dense.detach().contiguous()
        return embedding_bag(columns, table, starts, mode="sum", per_sample_weights=weights)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return ctx.sparse.transposed @ gradients[0], None


def compute_right_singular_vectors(
    matrix: SparseMatrix, rank: int, oversampling: int, iteration_count: int
) -> tuple[Tensor, Tensor]:
    """Return the `rank` leading right singular vectors and values, by subspace iteration.

    This is faster than `torch.svd_lowrank`, which also orthogonalises the left basis in each
    iteration and holds that basis in memory.
    """

    def multiply_gram_matrix(vectors: Tensor) -> Tensor:
        batches = vectors.split(_COLUMN_BATCH_SIZE, dim=1)
        return torch.cat([matrix.transposed @ (matrix @ batch) for batch in batches], dim=1)

    basis = torch.randn(matrix.matrix.shape[1], rank + oversampling, device=matrix.device)
    for _ in range(iteration_count):
        basis = torch.linalg.qr(multiply_gram_matrix(basis)).Q
    eigenvalues, eigenvectors = torch.linalg.eigh(basis.T @ multiply_gram_matrix(basis))
    rank = min(rank, *matrix.matrix.shape)
    vectors = basis @ eigenvectors.flip(-1)[:, :rank]
    return vectors, eigenvalues.flip(-1)[:rank].clamp(min=1e-12).sqrt()


def extend_singular_vectors(
    matrix: SparseMatrix, submatrix: SparseMatrix, vectors: Tensor
) -> Tensor:
    """Return `matrix.T @ submatrix @ vectors` as bfloat16: `vectors`, extended to all columns."""
    result = torch.empty(matrix.matrix.shape[1], vectors.shape[1], dtype=torch.bfloat16)
    for start in range(0, vectors.shape[1], _COLUMN_BATCH_SIZE):
        columns = slice(start, start + _COLUMN_BATCH_SIZE)
        result[:, columns] = matrix.transposed @ (submatrix @ vectors[:, columns])
    return result


def compute_singular_vectors(matrix: SparseMatrix, rank: int) -> tuple[Tensor, Tensor]:
    """Return the `rank` leading left and right singular vectors, times their values' roots."""
    right_vectors, values = compute_right_singular_vectors(
        matrix, rank, oversampling=rank, iteration_count=6
    )
    return (matrix @ right_vectors) * values.rsqrt(), right_vectors * values.sqrt()
