"""How many tokens a model can read, from its configuration alone."""

from collections.abc import Mapping
from typing import Any

from rerank_ray.errors import UserError

POSITIONS_AFTER_PADDING = ("roberta", "xlm-roberta", "camembert")


def get_position_limit(config: Mapping[str, Any], max_length: int | None, name: str) -> int | None:
    """Return the limit in tokens, or None if the model has none. A `max_length` above it is a UserError."""
    position_count = config.get("max_position_embeddings")
    if position_count and config.get("model_type") in POSITIONS_AFTER_PADDING:
        position_count -= config.get("pad_token_id", 1) + 1
    if max_length and position_count and max_length > position_count:
        raise UserError(f"max_length is {max_length}, but {name} reads at most {position_count} tokens")
    return position_count
