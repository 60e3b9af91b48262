"""Names in the model store and in `--set` that differ from their Python identifiers.

Stored versions and users' scripts depend on the values in this module, so never change one.
"""

# Config field -> `--set` and manifest key, in every config. A field that belongs to one model may
# declare `Field(alias=...)` instead.
SETTING_KEYS = {
    "early_stopping_epochs": "patience",
    "embedding_dim": "width",
    "initialisation": "start",
    "negative_count": "negatives",
    "popularity_exponent": "popularity",
    # DecisionCosts
    "false_accept_cost": "accept_disliked",
    "false_reject_cost": "reject_liked",
    "defer_positive_cost": "defer_liked",
    "defer_negative_cost": "defer_disliked",
    # TwoStageConfig
    "candidate_count": "pool",
    "hidden_dim": "hidden",
    "l2_penalty": "prior",
    "profile": "shape",
    # DataProfile
    "has_negative_feedback": "dislikes",
    "has_order": "ordered",
    "has_repeats": "repeats",
    "has_timestamps": "timed",
    "is_session_based": "sessions",
    "type_count": "types",
}

# Class name -> its submodule, parameter or buffer -> that attribute's part of an array's name.
ATTRIBUTE_NAMES: dict[str, dict[str, str]] = {
    "TwoStageModel": {"signal_modules": "parts", "cooldown": "rests"},
    "Ranker": {
        "stds": "spreads",
        "linear_weights": "linear",
        "hidden_weights": "inner",
        "hidden_bias": "bias",
        "output_weights": "outer",
    },
    "ACoupledCF": {"fold_in_negatives": "rivals"},
    "BayesMF": {
        "user_coefficients": "user_slopes",
        "item_coefficients": "item_slopes",
        "noise_precisions": "noises",
    },
    "CLSRGNN": {
        "attention_query": "attend_last",
        "attention_key": "attend_click",
        "position_bias": "recency",
    },
    "CouplingTower": {"attribute_embedding": "traits"},
    "DCCF": {"cluster_features": "places"},
    "DeepNGCF": {"layer_weights": "maps"},
    "NodeEncoder": {"attribute_embedding": "traits", "attribute_projection": "from_traits"},
    "TWDGNN": {"item_graph_embeddings": "item_heard", "basis_weights": "mixes"},
}

# Prefixes and names of a pipeline's arrays.
SCORER = "scorer"
POPULARITY_MODEL = "bestsellers"
BOUGHT_TOGETHER = "companions"
IS_REPEATABLE = "returnable"

# Manifest keys.
USER_ENCODER = "user_vocabulary"
ITEM_ENCODER = "item_vocabulary"

# Keys of `Serializable.tables`.
POSITIVE_THRESHOLD = "liked_from"
RATING_STATS = "scale"
LOG_TIME = "clock"
POPULARITY_ORDER = "bestsellers"
MIN_PURCHASE_WEIGHT = "heaviest"
ITEM_FEATURES = "items"
IDENTITY_MATRIX = "itself"
ITEM_USERS = "fans"
USER_ITEMS = "likes"
FIRST_USER = "first"
VECTOR_NORMS = "lengths"
POSITIVE_BOUNDARY = "liked_above"
TRANSITION_PROBABILITIES = "chances"
NODE_CLUSTERS = "cluster_of"
CLUSTER_DEGREES = "mate_counts"
GENRE_INDICES = "genre_traits"
GENRE_PROBABILITIES = "shares"


def get_setting_key(field_name: str) -> str:
    return SETTING_KEYS.get(field_name, field_name)


def get_attribute_name(owner: type, attribute: str) -> str:
    """Return the stored name of `attribute`, which `owner` defines or inherits."""
    for base in owner.__mro__:
        if stored_name := ATTRIBUTE_NAMES.get(base.__name__, {}).get(attribute):
            return stored_name
    return attribute
