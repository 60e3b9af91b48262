"""The routes that score the caller's candidate items."""

from typing import Annotated

from fastapi import Body, Request, Response

from app.http.route_classes import BodyRoute, RoleRouter
from app.http.routes.recommend import serve_list
from app.http.schemas import CandidatesBody, ContextualItemList, Predictions, RankBody
from app.serving.requests import ListRequest

router = RoleRouter(role="api", tags=["candidates"], route_class=BodyRoute)

_EXAMPLE = {"user_id": "customer-1", "items": ["moka-pot", "rooibos", "glass-teapot"]}


@router.post("/rank", response_model=ContextualItemList, operation_id="rank_rank_post")
async def rank_items(
    request: Request, body: Annotated[RankBody, Body(examples=[_EXAMPLE])]
) -> Response:
    """Return all of `items` by descending score. Those that the model lacks are last."""
    options = {"details": body.details}
    list_request = ListRequest(
        "rank", options, user_id=body.user_id, item_ids=body.items, viewer_id=body.user_id
    )
    return await serve_list(request, list_request)


@router.post("/predict", response_model=Predictions, operation_id="predict_predict_post")
async def predict_ratings(
    request: Request, body: Annotated[CandidatesBody, Body(examples=[_EXAMPLE])]
) -> Response:
    """Predict the user's rating of each item, with a decision to accept, defer or reject it."""
    list_request = ListRequest("predict", user_id=body.user_id, item_ids=body.items)
    return await serve_list(request, list_request)
