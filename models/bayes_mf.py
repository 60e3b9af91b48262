"""Bayesian matrix factorisation of ratings, by Gibbs sampling.

    r_ui ~ N(b_u + b_i + p_u . q_i, 1 / noise_precision)      (b_u, p_u) ~ N(x_u B, 1 / precision)

Items are modelled like users. The features x encode what was rated, regardless of the rating, and
any attributes. There is no regularisation to tune, since B and the precisions are sampled too. The
model stores the items' samples, and solves for a user's exact posterior under each of them.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from pydantic import Field
from scipy.sparse import csr_array
from scipy.special import ndtr
from torch import Tensor
from torch.distributions import Gamma
from torch.linalg import solve_triangular

from domain.arrays import Array, IntArray, iterate_batches
from domain.dataset import Dataset
from domain.histories import Histories
from models import stored_names
from models.base.rating_predictor import DEFER, DecisionCosts, RatingPredictor, Ratings
from models.base.scorer import Count, pad_columns
from models.ops import graph
from models.ops.sparse import Csr, SparseMatrix, compute_right_singular_vectors

_IMPLICIT_FEATURE_COUNT = 48  # singular vectors of the binary matrix of who rated what
_ATTRIBUTE_FEATURE_COUNT = 128  # the most frequent attribute values
_ATTRIBUTE_DROPOUT = 0.2
_MAX_HISTORY_LENGTH = 2000  # the most recent ratings of a user that serving uses
_MAX_TOTAL_SAMPLE_COUNT = 3_000_000  # summed over all items
_ROW_BATCH_SIZE = 2**12


class BayesMFConfig(DecisionCosts, frozen=True):
    factor_count: int = Field(12, ge=1, le=64, alias="factors")
    epochs: Count = 200  # Gibbs sweeps; the first fifth is burn-in
    sample_count: int = Field(64, ge=1, le=1000, alias="samples")  # the sweeps that are stored


class _Sample(NamedTuple):
    """The state of one Gibbs sweep that serving needs."""

    item_rows: Tensor
    user_coefficients: Tensor
    item_coefficients: Tensor
    user_precision: Tensor
    noise_precision: Tensor


class _GibbsSampler:
    """Samples the rows of either the users or the items. `ratings` has one row for each."""

    def __init__(self, ratings: Csr, attributes: Tensor, factor_count: int) -> None:
        self.ratings = ratings
        device = attributes.device
        damping = graph.compute_degrees(ratings.T.tocsr()) ** -0.25
        interactions = SparseMatrix(csr_array(_normalise_rows(ratings) * damping), device)
        basis = compute_right_singular_vectors(
            interactions,
            _IMPLICIT_FEATURE_COUNT,
            oversampling=_IMPLICIT_FEATURE_COUNT,
            iteration_count=6,
        )[0]
        basis /= (interactions @ basis).square().sum(1).mean().sqrt()
        self.basis = basis * torch.as_tensor(damping, device=device)[:, None]
        rating_counts = torch.as_tensor(graph.compute_degrees(ratings), device=device)
        self.features = _build_features(interactions @ basis, rating_counts, attributes)  # x
        self._eigendecomposition = torch.linalg.eigh(self.features.T @ self.features)
        # Column 0 is the bias.
        self.rows = 0.1 * torch.randn(len(self.features), 1 + factor_count, device=device)
        self.precision = self.rows.new_full((1 + factor_count,), 10)
        self._coefficient_precision = self.precision

    def sample_prior(self) -> None:
        """Sample the coefficients B and the precisions, conditional on the rows."""
        eigenvalues, eigenvectors = self._eigendecomposition
        precision = eigenvalues[:, None].clamp(min=0) * self.precision + self._coefficient_precision
        information = eigenvectors.T @ (self.features.T @ self.rows) * self.precision
        noise = torch.randn_like(information) * precision.rsqrt()
        self.coefficients = eigenvectors @ (information / precision + noise)
        self._coefficient_precision = _sample_precision(self.coefficients)
        self.precision = _sample_precision(self.rows - self.features @ self.coefficients)

    def sample_rows(self, other_rows: Tensor, noise_precision: Tensor) -> Tensor:
        """Sample the rows given `other_rows` and `noise_precision`. Return the squared error."""
        # With 1 in the other side's bias column, and that bias last, one product gives all sums.
        design = _build_design_rows(other_rows)
        outer_products = (design[:, :, None] * design[:, None]).flatten(1)
        squared_error = noise_precision.new_zeros(())
        for rows in iterate_batches(np.arange(len(self.rows)), 16 * _ROW_BATCH_SIZE):
            batch = slice(rows[0], rows[-1] + 1)
            ratings = self.ratings[batch]
            interactions = graph.replace_values(ratings, np.ones(ratings.nnz))
            gram = SparseMatrix(interactions, design.device) @ outer_products
            gram = gram.unflatten(1, (design.shape[1], -1))
            sums = SparseMatrix(ratings, design.device) @ design
            precision = noise_precision * gram[:, :-1, :-1] + self.precision.diag()
            prior_information = self.features[batch] @ self.coefficients * self.precision
            information = noise_precision * (sums - gram[:, -1])[:, :-1] + prior_information
            cholesky = torch.linalg.cholesky(precision)
            whitened = solve_triangular(cholesky, information[..., None], upper=False)
            whitened = whitened + torch.randn_like(whitened)
            sampled = solve_triangular(cholesky.mT, whitened, upper=True)[..., 0]
            self.rows[batch] = sampled
            weights = torch.cat([sampled, torch.ones_like(sampled[:, :1])], dim=1)
            squared_error += (weights * ((gram * weights[:, None]).sum(2) - 2 * sums)).sum()
        return (squared_error + float(np.square(self.ratings.data).sum())).clamp(min=0)


class BayesMF(RatingPredictor):
    """For each of S samples, a user is (b, p, 1) / S and an item (1, q, b), in standard units."""

    config: BayesMFConfig
    uses_attributes = True
    basis: Tensor  # [M, implicit features]
    user_coefficients: Tensor  # [S, X, 1 + d]
    item_coefficients: Tensor
    precisions: Tensor  # [S, 1 + d] of the users' prior
    noise_precisions: Tensor  # [S]

    def __init__(self, config: BayesMFConfig) -> None:
        super().__init__(config)
        self.register_buffer("basis", torch.empty(0))
        self.register_buffer("user_coefficients", torch.empty(0))
        self.register_buffer("item_coefficients", torch.empty(0))
        self.register_buffer("precisions", torch.empty(0))
        self.register_buffer("noise_precisions", torch.empty(0))

    # Training

    def estimate_training_bytes(self, data: Dataset) -> int:
        """Return the size of the features x for `data`, and of the parts that they copy."""
        row_count = data.user_count + data.item_count
        return 4 * row_count * (2 * _IMPLICIT_FEATURE_COUNT + _ATTRIBUTE_FEATURE_COUNT)

    def initialise_state(self, data: Dataset, rng: np.random.Generator) -> None:
        histories = data.group_by_user().select_ratings()
        levels = np.unique(histories.rating)
        self.store_rating_scale(histories.rating, levels, data.rating_scale)
        boundaries = np.array([-np.inf, *(levels[1:] + levels[:-1]) / 2, np.inf])
        positive_level = np.searchsorted(levels, self.positive_threshold)
        self.tables[stored_names.POSITIVE_BOUNDARY] = boundaries[[positive_level]]
        ratings = csr_array(
            (self._standardise_ratings(histories), (histories.row, histories.item)),
            (data.user_count, data.item_count),
        )
        # Without this dropout, the prior of a user with no attributes would be an extrapolation.
        keeps_attributes = rng.random((data.user_count, 1)) >= _ATTRIBUTE_DROPOUT
        user_attributes = self.to_tensor(data.user_attributes * keeps_attributes)
        item_attributes = self.to_tensor(data.item_attributes)
        users = _GibbsSampler(ratings, user_attributes, self.config.factor_count)
        items = _GibbsSampler(ratings.T.tocsr(), item_attributes, self.config.factor_count)

        samples = _Sample(*map(torch.stack, zip(*self._run_sweeps(users, items), strict=True)))
        self.basis = users.basis
        self.item_vectors = _build_item_vectors(samples.item_rows)
        self.user_coefficients = samples.user_coefficients
        self.item_coefficients = samples.item_coefficients
        self.precisions = samples.user_precision
        self.noise_precisions = samples.noise_precision

    def _run_sweeps(self, users: _GibbsSampler, items: _GibbsSampler) -> list[_Sample]:
        """Sample `users` and `items` alternately, and return evenly spaced sweeps after burn-in."""
        epochs = self.config.epochs
        max_sample_count = max(_MAX_TOTAL_SAMPLE_COUNT // len(items.rows), 8)
        sample_count = min(self.config.sample_count, max_sample_count)
        stored_sweeps = set(np.linspace(epochs - 1, epochs // 5, sample_count).astype(int))
        noise_precision = users.rows.new_tensor(1.5)
        samples = []
        for sweep in range(epochs):
            users.sample_prior()
            users.sample_rows(items.rows, noise_precision)
            items.sample_prior()
            squared_error = items.sample_rows(users.rows, noise_precision)
            noise_precision = Gamma(1 + users.ratings.nnz / 2, 0.5 + squared_error / 2).sample()
            if sweep in stored_sweeps:
                sample = _Sample(
                    item_rows=items.rows.clone(),
                    user_coefficients=users.coefficients,
                    item_coefficients=items.coefficients,
                    user_precision=users.precision,
                    noise_precision=noise_precision,
                )
                samples.append(sample)
        return samples

    def _standardise_ratings(self, histories: Histories) -> Array:
        mean, std, _, _ = self.tables[stored_names.RATING_STATS]
        standardised: Array = (histories.rating - mean) / std
        return standardised.astype(np.float32)

    # Serving

    def update_items(self, items: IntArray, attributes: IntArray) -> None:
        """Set each of `items` that had no rating to the prior mean for its `attributes`."""
        is_new = items >= len(self.basis)
        implicit_count = self.item_coefficients.shape[1] - 2 - _ATTRIBUTE_FEATURE_COUNT
        implicit = self.basis.new_zeros(int(is_new.sum()), implicit_count)
        rating_counts = implicit.new_ones(len(implicit))
        features = _build_features(implicit, rating_counts, self.to_tensor(attributes[is_new]))
        vectors = _build_item_vectors(features @ self.item_coefficients)
        self.item_vectors = pad_columns(self.item_vectors, items, self.item_vectors[:, 0])
        self.item_vectors[:, self.to_tensor(items[is_new])] = vectors

    def encode_histories(self, histories: Histories) -> Tensor:
        means, _ = self._solve_posterior(histories)
        return means.flatten(1) / len(self.noise_precisions)

    def _solve_posterior(self, histories: Histories) -> tuple[Tensor, Tensor]:
        """Return the posterior means [B, S, d + 2] and approximate bias variances [B]."""
        histories = histories.select_latest(_MAX_HISTORY_LENGTH)
        trained_events = histories.select_events(histories.item < len(self.basis))
        interactions = graph.build_binary_matrix(trained_events, len(self.basis))
        features = _build_features(
            self.to_sparse_matrix(_normalise_rows(interactions)) @ self.basis,
            self.to_tensor(graph.compute_degrees(interactions)),
            self.to_tensor(histories.user_attributes),
        )
        items = self.to_tensor(histories.item)
        ratings = self.to_tensor(self._standardise_ratings(histories))
        noise_precisions = self.noise_precisions[:, None, None]
        sums = []
        for start, stop in pairwise(histories.offsets.tolist()):
            design = self._get_item_samples(items[start:stop])
            design[:, -1] = ratings[start:stop] - design[:, -1]
            sums.append(noise_precisions * (design[:, :-1] @ design.mT))
        precision, information = torch.stack(sums).split(self.config.factor_count + 1, dim=3)
        precision = precision + self.precisions.diag_embed()
        prior_means = (features @ self.user_coefficients).transpose(0, 1)
        information = information[..., 0] + prior_means * self.precisions
        cholesky = torch.linalg.cholesky(precision)
        means = torch.cholesky_solve(information[..., None], cholesky)[..., 0]
        return torch.nn.functional.pad(means, (0, 1), value=1), 1 / precision[..., 0, 0].mean(1)

    def _get_item_samples(self, items: Tensor) -> Tensor:
        """Return a copy of the samples of `items`: [S, d + 2, len(items)]."""
        shape = len(self.noise_precisions), self.config.factor_count + 2, len(items)
        return self.item_vectors.index_select(1, items).view(shape)

    def predict_ratings(self, histories: Histories, targets: Histories) -> Ratings:
        mean, std, min_rating, max_rating = self.tables[stored_names.RATING_STATS]
        predicted_means = np.empty(len(targets.item))
        predicted_stds = np.empty(len(targets.item))
        noise_variance = 1 / self.noise_precisions.mean()
        batch_size = _ROW_BATCH_SIZE // len(self.noise_precisions)
        for rows in iterate_batches(np.arange(len(histories)), batch_size):
            users, bias_variances = self._solve_posterior(histories.select_rows(rows))
            batch_pairs = np.arange(targets.offsets[rows[0]], targets.offsets[rows[-1] + 1])
            for pairs in iterate_batches(batch_pairs, _ROW_BATCH_SIZE):
                row = self.to_tensor(targets.row[pairs] - rows[0])
                items = self._get_item_samples(self.to_tensor(targets.item[pairs]))
                samples = (users[row] * items.permute(2, 0, 1)).sum(2)
                variances = samples.var(1, correction=0) + bias_variances[row] + noise_variance
                predicted_means[pairs] = samples.mean(1).cpu()
                predicted_stds[pairs] = variances.sqrt().cpu()
        values = mean + std * predicted_means
        z_scores = (values - self.tables[stored_names.POSITIVE_BOUNDARY]) / (std * predicted_stds)
        decisions = self.config.select_decisions(ndtr(z_scores))
        if min_rating == max_rating:  # constant ratings carry no information
            decisions[:] = DEFER
        return Ratings(values.clip(min_rating, max_rating), decisions)


def _build_features(implicit: Tensor, rating_counts: Tensor, attributes: Tensor) -> Tensor:
    """Return rows of x from the `implicit` features, `rating_counts` and encoded `attributes`.

    The constant factors set the prior scale of each part.
    """
    indicators = implicit.new_zeros(len(implicit), 1 + _ATTRIBUTE_FEATURE_COUNT)
    indicators.scatter_(1, attributes * (attributes <= _ATTRIBUTE_FEATURE_COUNT), 0.5)
    indicators[:, 0] = 3  # the padding index's column is the intercept
    return torch.cat([implicit, 0.3 * (rating_counts[:, None].log() - 3), indicators], dim=1)


def _normalise_rows(interactions: Csr) -> Csr:
    return graph.normalise_by_degrees(interactions, np.ones(interactions.shape[1], np.float32))


def _sample_precision(errors: Tensor) -> Tensor:
    return Gamma(1 + len(errors) / 2, 0.1 + errors.square().sum(0) / 2).sample()


def _build_design_rows(rows: Tensor) -> Tensor:
    """Convert `rows` of the form (b, q) to (1, q, b)."""
    return torch.cat([torch.ones_like(rows[..., :1]), rows[..., 1:], rows[..., :1]], dim=-1)


def _build_item_vectors(rows: Tensor) -> Tensor:
    """Convert the sampled item `rows` [S, n, 1 + d] to item vectors [S (d + 2), n]."""
    return _build_design_rows(rows).mT.flatten(0, 1).contiguous()
