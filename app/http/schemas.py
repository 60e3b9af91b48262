"""The request and response models of the HTTP API.

A model's `title`, or else its class name, is its public name in the OpenAPI document. A subclass
inherits `title`, so it needs its own.
"""

from typing import Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

from app.admin.experiments import Experiment
from app.serving.options import ListOptions, Scenario
from domain.attributes import ItemChange, UserChange
from domain.events import Event, Id
from domain.validation import StrictModel
from models.base.rating_predictor import Decision

_MAX_EXPLAINED_USERS = 10
_MAX_WRITE_BATCH_SIZE = 10_000

# List requests


class ViewerOptions(ListOptions):
    user_id: Id | None = Field(
        None, description="The user who sees the list: for `seen=exclude`, experiments and the log."
    )


class ExplainOptions(ListOptions):
    user_id: Id
    item_id: Id


class BatchRecommendBody(ListOptions, title="UsersBody"):
    user_ids: list[Id] = Field(max_length=1000)

    @model_validator(mode="after")
    def _check_user_count(self) -> Self:
        user_count = len(self.user_ids)
        if self.explain and user_count > _MAX_EXPLAINED_USERS:
            raise ValueError(f"explain takes at most {_MAX_EXPLAINED_USERS} users")
        if self.cursor and user_count > 1:
            raise ValueError(f"cursor belongs to one user's list, not {user_count} user_ids")
        return self


class SimilarItemsBody(ViewerOptions, title="ItemsBody"):
    items: list[Id] = Field(max_length=100, description="The query items, such as a cart.")


class SessionBody(ListOptions):
    items: list[Id] | None = Field(None, max_length=1000, description="Clicks, oldest first.")
    session_id: Id | None = Field(None, description="A session whose events are in the log.")
    user_id: Id | None = None

    @model_validator(mode="after")
    def _require_items_or_session_id(self) -> Self:
        if (self.items is None) == (self.session_id is None):
            raise ValueError("give either items or session_id")
        return self


class CandidatesBody(StrictModel):
    user_id: Id
    items: list[Id] = Field(max_length=1000, description="A repeated id counts once.")


class RankBody(CandidatesBody):
    details: bool = Field(False, description="Include each item's attributes.")


# List responses


class Attribution(BaseModel, title="Cause"):
    item_id: str = Field(description="An item in the history.")
    contribution: float = Field(description="The decrease in the score if the item is removed.")


class ScoredItem(BaseModel):
    item_id: str = Field(examples=["sencha-green-tea"])
    score: float = Field(examples=[0.91])
    attributes: dict[str, Any] | None = Field(None, description="Present with `details`.")
    reason: str | None = Field(None, description="Present with `explain`.")
    because: list[Attribution] | None = Field(None, description="Present with `explain`.")


class ResponseMetadata(BaseModel):
    model_version: str | None = Field(description="Null until a version is active.")
    request_id: str = Field(description="Send it with the events that result from the list.")
    degraded: list[Literal["cache", "database", "model"]]
    experiment: dict[str, str] | None = Field(
        None, description="The experiment's `name`, and the user's `arm`."
    )


class ItemList(ResponseMetadata):
    items: list[ScoredItem]
    source: Literal["model", "popular"]
    next_cursor: str | None = Field(description="Null on the last page.")


class ContextualItemList(ItemList, title="ItemListFromItems"):
    unknown_items: list[str] = Field(description="The request's items that the model lacks.")


class ItemLists(BaseModel):
    results: list[ItemList]


class Explanation(ResponseMetadata):
    item_id: str
    shown: bool
    rank: int | None = Field(description="Null unless the item is eligible and in the top 1,000.")
    reason: str
    detail: str
    because: list[Attribution]


class RatedItem(BaseModel):
    item_id: str = Field(examples=["rooibos"])
    rating: float = Field(examples=[4.3])
    decision: Decision


class Predictions(ResponseMetadata):
    items: list[RatedItem]
    unknown_items: list[str] = Field(description="They get the user's mean rating, and `defer`.")


# Events, items and users


class EventsBody(StrictModel):
    events: list[Event] = Field(max_length=_MAX_WRITE_BATCH_SIZE, fail_fast=True)


class ItemChanges(StrictModel):
    items: list[ItemChange] = Field(max_length=_MAX_WRITE_BATCH_SIZE, fail_fast=True)


class UserChanges(StrictModel):
    users: list[UserChange] = Field(max_length=_MAX_WRITE_BATCH_SIZE, fail_fast=True)


class WriteResult(BaseModel, title="Receipt"):
    stored: int
    duplicates: int


class UserData(BaseModel, title="Person"):
    user_id: str
    attributes: dict[str, Any]
    merged_from: list[str]
    events: list[dict[str, Any]]
    shown: list[dict[str, Any]]


class MergeBody(StrictModel, title="Merge"):
    visitor_id: Id = Field(alias="from", description="The visitor's id, such as a cookie's.")


class AffectedEventCount(BaseModel, title="Affected"):
    events: int


# Administration and probes


class QueuedJob(BaseModel):
    job_id: str


class ScenarioList(BaseModel, title="Scenarios"):
    scenarios: dict[str, Scenario]


class ExperimentList(BaseModel, title="Experiments"):
    experiments: list[Experiment]


class Health(BaseModel):
    status: str = "ok"


class Readiness(Health):
    model_version: str
    degraded: list[str] = Field(description="Contains `model` until the active version is loaded.")
