"""Defines a click: an attributed event that is neither an impression nor negative."""

import math

from domain.feedback import get_type_names
from engine.recommender import Recommender
from storage.repositories.served_lists import ClickRule


def build_click_rule(recommender: Recommender) -> ClickRule:
    """Express the ratings that are negative for `recommender` as an interval that SQL can test."""
    interpretation = recommender.get_view("recommend").pipeline.interpretation
    scale = interpretation.rating_scale
    negative_ratings = {
        "unsigned": (-2 * scale, scale / 2),
        "signed": (-2 * scale, math.ulp(1)),  # includes 0
        "counts": (-math.inf, 0.0),
    }[interpretation.rating_kind]
    excluded_types = get_type_names("impression", "dislike")
    return ClickRule(excluded_types, negative_ratings, interpretation.unrated_code)
