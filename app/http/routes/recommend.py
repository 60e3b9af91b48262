"""The routes that return lists."""

from collections.abc import Sequence
from itertools import batched
from typing import Annotated

from fastapi import Body, HTTPException, Request, Response

from app.errors import InvalidOptionError
from app.http.query_params import (
    describe_parameters,
    parse_list_options,
    parse_path_id,
    parse_query,
)
from app.http.route_classes import BodyRoute, RawRequestRoute, RoleRouter
from app.http.schemas import (
    BatchRecommendBody,
    ContextualItemList,
    ExplainOptions,
    Explanation,
    ItemList,
    ItemLists,
    SessionBody,
    SimilarItemsBody,
    ViewerOptions,
)
from app.serving.options import DEFAULT_OPTIONS, MAX_K, MAX_RESPONSE_BYTES, ListOptions
from app.serving.requests import ListRequest
from app.serving.responses import EncodedResponse
from app.serving.worker import get_worker

get_router = RoleRouter(role="api", tags=["lists"], route_class=RawRequestRoute)
post_router = RoleRouter(role="api", tags=["lists"], route_class=BodyRoute)

_MAX_BATCH_ITEMS = 50_000
_BATCH_EXAMPLE = {"user_ids": ["customer-1", "customer-2"], "k": 5}
_SESSION_EXAMPLE = {"items": ["sencha-green-tea", "glass-teapot"], "k": 5}
_SIMILAR_EXAMPLE = {"items": ["moka-pot"], "mode": "together"}


@get_router.get(
    "/recommend/{user:path}",
    response_model=ItemList,
    operation_id="recommend_recommend__user__get",
    openapi_extra=describe_parameters(user="customer-1"),
)
async def recommend_items(request: Request) -> Response:
    """Return a list that reflects the user's latest event. An unknown user gets popular items."""
    user_id = parse_path_id(request, "user")
    options = parse_list_options(request.scope["query_string"], ListOptions).options
    return await serve_list(request, ListRequest("recommend", options, user_id, viewer_id=user_id))


@post_router.post(
    "/recommend", response_model=ItemLists, operation_id="recommend_for_many_recommend_post"
)
async def recommend_for_users(
    request: Request, body: Annotated[BatchRecommendBody, Body(examples=[_BATCH_EXAMPLE])]
) -> Response:
    """Return a list for each of `user_ids`, in the same order."""
    options = body.get_explicit_options()
    max_bytes = MAX_RESPONSE_BYTES // max(len(body.user_ids), 1)
    list_requests = [
        ListRequest("recommend", options, user_id, viewer_id=user_id, max_bytes=max_bytes)
        for user_id in body.user_ids
    ]
    # In several batches, so that other requests are served between them.
    max_k = options.get("k", MAX_K if "scenario" in options else DEFAULT_OPTIONS["k"])
    responses: list[EncodedResponse] = []
    for batch in batched(list_requests, _MAX_BATCH_ITEMS // max_k, strict=False):
        responses += await _compute_lists(request, batch)
    request_id = request.scope["request_id"]
    bodies = [
        _log_and_finalize(request, response, f"{request_id}-{index}")
        for index, response in enumerate(responses)
    ]
    return Response(b'{"results":[%b]}' % b",".join(bodies), media_type="application/json")


@post_router.post(
    "/session/next",
    response_model=ContextualItemList,
    operation_id="next_in_session_session_next_post",
)
async def recommend_next_items(
    request: Request, body: Annotated[SessionBody, Body(examples=[_SESSION_EXAMPLE])]
) -> Response:
    """Return the items that the session is most likely to click next."""
    list_request = ListRequest(
        "session",
        body.get_explicit_options(),
        user_id=body.user_id,
        session_id=body.session_id,
        item_ids=body.items or (),
        viewer_id=body.user_id,
    )
    return await serve_list(request, list_request)


@get_router.get(
    "/similar/{item:path}",
    response_model=ContextualItemList,
    operation_id="similar_similar__item__get",
    openapi_extra=describe_parameters(ViewerOptions, item="sencha-green-tea"),
)
async def find_similar_to_item(request: Request) -> Response:
    """Return items similar to `item`, or bought with it. A new item is matched by attributes."""
    item_id = parse_path_id(request, "item")
    options, viewer_id = parse_list_options(request.scope["query_string"], ViewerOptions)
    list_request = ListRequest("similar", options, item_ids=[item_id], viewer_id=viewer_id)
    return await serve_list(request, list_request)


@post_router.post(
    "/similar", response_model=ContextualItemList, operation_id="similar_to_many_similar_post"
)
async def find_similar_to_items(
    request: Request, body: Annotated[SimilarItemsBody, Body(examples=[_SIMILAR_EXAMPLE])]
) -> Response:
    """Return one list of items similar to all of `items`, or bought with them."""
    options = body.get_explicit_options()
    list_request = ListRequest("similar", options, item_ids=body.items, viewer_id=body.user_id)
    return await serve_list(request, list_request)


@get_router.get(
    "/popular",
    response_model=ItemList,
    operation_id="popular_popular_get",
    openapi_extra=describe_parameters(ViewerOptions),
)
async def list_popular_items(request: Request) -> Response:
    """Return the items with recent positive feedback from the most users."""
    options, viewer_id = parse_list_options(request.scope["query_string"], ViewerOptions)
    return await serve_list(request, ListRequest("recommend", options, viewer_id=viewer_id))


@get_router.get(
    "/explain",
    response_model=Explanation,
    operation_id="explain_explain_get",
    openapi_extra=describe_parameters(ExplainOptions),
)
async def explain_item(request: Request) -> Response:
    """Explain why an item is in a user's list under these options, or what excludes it."""
    query = parse_query(request.scope["query_string"], ExplainOptions)
    list_request = ListRequest(
        "explain",
        query.get_explicit_options(),
        user_id=query.user_id,
        item_ids=[query.item_id],
        viewer_id=query.user_id,
    )
    return await serve_list(request, list_request)


async def serve_list(request: Request, list_request: ListRequest) -> Response:
    (response,) = await _compute_lists(request, [list_request])
    body = _log_and_finalize(request, response, request.scope["request_id"])
    return Response(body, media_type="application/json")


async def _compute_lists(
    request: Request, list_requests: Sequence[ListRequest]
) -> list[EncodedResponse]:
    """Authorise and process `list_requests`, which have the same kind and options."""
    options = list_requests[0].options
    if "model_version" in options and request.scope["role"] != "admin":
        raise HTTPException(403, "model_version needs the admin key")
    if options.get("mode") == "together" and list_requests[0].kind != "similar":
        raise InvalidOptionError("mode", "`together` applies only to /similar")
    return await get_worker(request).process_requests(list_requests)


def _log_and_finalize(request: Request, response: EncodedResponse, request_id: str) -> bytes:
    """Queue `response` for the served-list log, and return its JSON with `request_id`."""
    get_worker(request).served_list_logger.log_response(request_id, response)
    return response.finalize_body(request_id)
