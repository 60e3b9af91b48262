"""An experiment's arms and primary metric, and the assignment of users to arms."""

from hashlib import blake2b
from typing import Literal

from pydantic import Field, model_validator

from domain.events import Id
from domain.validation import StrictModel

Metric = Literal["click_through", "conversion", "revenue"]


class Arm(StrictModel):
    """A variant of an experiment. With only a `name`, it serves the default lists."""

    name: Id
    weight: float = Field(1, ge=0.001, le=1000, description="Its relative share of the users.")
    model_version: Id | None = None
    scenario: Id | None = Field(
        None, description="It replaces the experiment's scenario, and adds its rules to any other."
    )
    bestsellers: bool = Field(
        False, description="Serve the popularity baseline, with the same rules."
    )


class Design(StrictModel):
    name: Id
    arms: list[Arm] = Field(min_length=2, max_length=4, description="The first is the control.")
    metric: Metric = Field("conversion", description="The metric that determines the winner.")
    scenario: Id | None = Field(None, description="Include only requests with this scenario.")

    @model_validator(mode="after")
    def _require_unique_arm_names(self) -> Design:
        if len({arm.name for arm in self.arms}) < len(self.arms):
            raise ValueError("the names of the arms must be unique")
        return self

    def assign_arm(self, user_id: str) -> Arm:
        """Hash `user_id` with the name: workers agree, and experiments are independent."""
        digest = blake2b(f"{self.name}\n{user_id}".encode(), digest_size=6).digest()
        remaining_weight = int.from_bytes(digest) / 2**48 * sum(arm.weight for arm in self.arms)
        for arm in self.arms:
            remaining_weight -= arm.weight
            if remaining_weight < 0:
                break
        return arm
