"""Resolves a request's model version, experiment arm, options and cache key."""

from hashlib import blake2b
from typing import NamedTuple

import orjson

from app.errors import ConflictError, InvalidOptionError
from app.experiments.design import Arm, Design
from app.serving.model_manager import ModelManager
from app.serving.requests import ListRequest, Options, ResolvedOptions, resolve_options
from engine.queries import NO_USER_KEY
from engine.recommender import Recommender
from storage.errors import DatabaseDownError
from storage.repositories.histories import Revisions

_UNKNOWN_USER = (NO_USER_KEY, "")  # the key and the revision; unknown users share a cache entry
_NO_RATING_MODEL_MESSAGE = (
    "no rating model is active: either the log had no ratings at training time (send ratings, "
    "then train), or the model failed the promotion check (GET /admin/models gives the reason)"
)


class ArmAssignment(NamedTuple):
    design: Design
    arm: Arm
    recommender: Recommender


class PreparedRequest(NamedTuple):
    request: ListRequest
    resolved: ResolvedOptions
    recommender: Recommender
    user_key: int
    cache_key: str
    scenario: str | None  # the one that is logged
    arm_assignment: ArmAssignment | None


def prepare_request(
    request: ListRequest, revisions: Revisions, manager: ModelManager
) -> PreparedRequest | Exception:
    """Resolve `request` against `manager`. An error is returned, so that the batch continues."""
    options = request.options
    arm_scenario = None
    try:
        assignment = _assign_arm(request, manager) if manager.experiments else None
        if assignment:
            recommender = assignment.recommender
            options, arm_scenario = _apply_arm_scenario(options, assignment)
        else:
            recommender = manager.get_recommender(options.get("model_version"))
        arm_options = manager.scenarios[arm_scenario] if arm_scenario else {}
        resolved = resolve_options(options, manager.scenarios, manager.catalogue, arm_options)
    except (InvalidOptionError, DatabaseDownError) as error:
        return error
    if request.kind == "predict" and "predict" not in recommender.pipelines:
        return ConflictError(_NO_RATING_MODEL_MESSAGE)
    user_id = request.user_id
    if not user_id and resolved.options["seen"] == "exclude":
        user_id = request.viewer_id  # /popular and /similar read a history only to exclude it
    user_key, user_revision = revisions.users.get(user_id or "", _UNKNOWN_USER)
    dependencies = (  # every value that the response depends on
        recommender.name,
        recommender.is_baseline,
        user_id == request.user_id,
        revisions.store_revision,
        (user_key, user_revision),
        revisions.sessions.get(request.session_id or ""),
        resolved.now,
        request.kind,
        dict(options),
        arm_scenario,
        request.session_id,
        request.item_ids,
        request.max_bytes if resolved.options["details"] else None,
    )
    cache_key = f"nextpick:{blake2b(orjson.dumps(dependencies), digest_size=16).hexdigest()}"
    scenario = options.get("scenario")
    return PreparedRequest(
        request, resolved, recommender, user_key, cache_key, scenario, assignment
    )


def _assign_arm(request: ListRequest, manager: ModelManager) -> ArmAssignment | None:
    """Return None unless the viewer of `request`, or else its session, is in an experiment."""
    unit_id = request.viewer_id or request.session_id
    experiments = manager.experiments
    design = experiments.get(request.options.get("scenario")) or experiments.get(None)
    if not (design and unit_id) or "model_version" in request.options:
        return None
    arm = design.assign_arm(unit_id)
    try:
        recommender = manager.get_recommender(arm.model_version)
    except InvalidOptionError:  # serve the default list; the results show a sample ratio mismatch
        return None
    if arm.bestsellers:
        recommender = recommender.popularity_baseline
    return ArmAssignment(design, arm, recommender)


def _apply_arm_scenario(options: Options, assignment: ArmAssignment) -> tuple[Options, str | None]:
    """Return the request's `options`, and the scenario to layer under them, if any.

    An arm's scenario replaces only the experiment's own. Any other keeps its rules and options.
    """
    arm_scenario = assignment.arm.scenario
    request_scenario = options.get("scenario")
    if arm_scenario and request_scenario == assignment.design.scenario:
        return {**options, "scenario": arm_scenario}, None
    return options, arm_scenario if arm_scenario != request_scenario else None
