"""The serving baseline: FastAPI over implicit's ALS, with no database, authentication or cache.

python -m benchmarks.als_server EVENTS FACTORS PORT
"""

import csv
import gzip
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import uvicorn
from fastapi import FastAPI
from implicit.als import AlternatingLeastSquares
from implicit.recommender_base import RecommenderBase
from pydantic import BaseModel
from scipy.sparse import csr_matrix
from threadpoolctl import threadpool_limits


class ScoredItem(BaseModel):
    item_id: str
    score: float


class ListResponse(BaseModel):
    items: list[ScoredItem]


class SessionRequest(BaseModel):
    items: list[str]
    k: int = 10


class InteractionMatrix(NamedTuple):
    counts: csr_matrix  # [users, items]
    user_ids: list[str]
    item_ids: list[str]


def read_interactions(file: Path) -> list[tuple[str, str]]:
    """Return the user id, or else the session id, and the item id of each event in `file`."""
    with gzip.open(file, "rt") as stream:
        rows = csv.DictReader(stream)
        return [(row.get("user_id") or row["session_id"], row["item_id"]) for row in rows]


def load_interaction_matrix(file: Path) -> InteractionMatrix:
    users, items = zip(*read_interactions(file), strict=True)
    user_ids, rows = np.unique(users, return_inverse=True)
    item_ids, columns = np.unique(items, return_inverse=True)
    counts = csr_matrix((np.ones(len(rows), np.float32), (rows, columns)))
    return InteractionMatrix(counts, user_ids.tolist(), item_ids.tolist())


def fit_one_iteration(counts: csr_matrix, factor_count: int) -> RecommenderBase:
    """Fit ALS on `counts` for one iteration, since convergence does not affect serving speed."""
    model = AlternatingLeastSquares(factor_count, regularization=100, alpha=40, iterations=1)
    model.fit(counts, show_progress=False)
    return model


def create_app(file: Path, factor_count: int) -> FastAPI:
    counts, user_ids, item_ids = load_interaction_matrix(file)
    user_index = {user_id: row for row, user_id in enumerate(user_ids)}
    item_index = {item_id: column for column, item_id in enumerate(item_ids)}
    model = fit_one_iteration(counts, factor_count)
    app = FastAPI()

    def build_response(columns: np.ndarray, scores: np.ndarray) -> ListResponse:
        pairs = zip(columns.tolist(), scores.tolist(), strict=True)
        items = [ScoredItem(item_id=item_ids[column], score=score) for column, score in pairs]
        return ListResponse(items=items)

    constant_response = build_response(np.arange(10), np.ones(10))

    @app.get("/recommend/{user_id}")
    async def recommend_items(user_id: str, k: int = 10) -> ListResponse:
        row = user_index[user_id]
        return build_response(*model.recommend(row, counts[row], N=k))

    @app.post("/session/next")
    async def recommend_next_items(session: SessionRequest) -> ListResponse:
        columns = sorted({item_index[item_id] for item_id in session.items})
        values = np.ones(len(columns), np.float32)
        row = csr_matrix((values, columns, [0, len(columns)]), shape=(1, len(item_ids)))
        columns, scores = model.recommend(
            0, row, N=session.k, filter_already_liked_items=False, recalculate_user=True
        )
        return build_response(columns, scores)

    @app.get("/constant/{user_id}")
    async def get_constant_response(user_id: str) -> ListResponse:
        """Do no scoring, which gives the upper bound on FastAPI's throughput."""
        return constant_response

    return app


def main() -> None:
    file, factor_count, port = sys.argv[1:]
    with threadpool_limits(1, "blas"):
        app = create_app(Path(file), int(factor_count))
        uvicorn.run(app, port=int(port), log_level="warning", access_log=False)


if __name__ == "__main__":
    main()
