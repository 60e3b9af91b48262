"""Nearest-neighbour search within k-means clusters, which avoids comparing all pairs."""

import warnings

import numpy as np
import torch
from scipy.cluster.vq import kmeans2, vq
from torch import Tensor

from domain.arrays import Array, IntArray
from models.ops.graph import build_adjacency_matrix
from models.ops.sparse import Csr

_DISTANCE_BATCH_SIZE = 2**24


def fit_k_means(
    points: Array, cluster_count: int, rng: np.random.Generator
) -> tuple[Array, IntArray]:
    """Return `cluster_count` centroids, and the cluster of each of `points`."""
    with warnings.catch_warnings(action="ignore"):  # An empty cluster is harmless.
        centroids, _ = kmeans2(points, cluster_count, minit="points", rng=rng)
    return centroids, find_nearest_centroids(points, centroids)


def find_nearest_centroids(points: Array, centroids: Array) -> IntArray:
    return vq(points, centroids, check_finite=False)[0].astype(np.int64)


def find_cluster_neighbours(
    points: Tensor,
    point_clusters: IntArray,
    nodes: IntArray,
    node_clusters: IntArray,
    node_vectors: Tensor,
    neighbour_count: int,
) -> Csr:
    """Link each of `nodes` to the `neighbour_count` nearest other `points` in its cluster."""
    neighbours: list[Array] = [np.empty(0, dtype=np.int64)] * len(nodes)
    for cluster in np.unique(node_clusters):
        members = np.flatnonzero(point_clusters == cluster)
        member_vectors = points.index_select(0, torch.as_tensor(members, device=points.device))
        query_rows = np.flatnonzero(node_clusters == cluster)
        batch_count = 1 + len(query_rows) * len(members) // _DISTANCE_BATCH_SIZE
        for rows in np.array_split(query_rows, batch_count):
            distances = torch.cdist(node_vectors[torch.as_tensor(rows)], member_vectors)
            nearest = distances.topk(min(neighbour_count + 1, len(members)), largest=False).indices
            for row, candidates in zip(rows, members[nearest.cpu().numpy()], strict=True):
                neighbours[row] = candidates[candidates != nodes[row]][:neighbour_count]
    return build_adjacency_matrix(neighbours, len(points))
