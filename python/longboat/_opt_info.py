"""An opt_info as the JSON text that liblongboat reads."""

from __future__ import annotations

import json
import math
import os
from typing import Any, Mapping

import numpy as np

from longboat._library import InvalidRequest

MAX_DEPTH = 8
BEYOND_FLOAT32 = 1e300


def _to_json_value(value: Any, depth: int) -> Any:
    """Paddle's own opt_info holds all sorts of objects. As text, any that matter are refused."""
    if isinstance(value, (np.generic, np.ndarray)):
        value = value.tolist()
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else math.copysign(BEYOND_FLOAT32, value)
    if value is None or isinstance(value, (int, float, str)):
        return value
    if isinstance(value, (bytes, os.PathLike)):
        return os.fsdecode(value)
    if isinstance(value, Mapping) and depth < MAX_DEPTH:
        return {str(name): _to_json_value(item, depth + 1) for name, item in value.items()}
    if isinstance(value, (list, tuple)) and depth < MAX_DEPTH:
        return [_to_json_value(item, depth + 1) for item in value]
    return f"<{type(value).__name__}>"


def encode(opt_info: Mapping[str, Any] | None) -> bytes:
    if opt_info is not None and not isinstance(opt_info, Mapping):
        raise InvalidRequest(
            f'opt_info must be a dict with "tables" or "fleet_desc", not {type(opt_info).__name__}'
        )
    members = dict(opt_info or {})
    if hasattr(members.get("fleet_desc"), "ListFields"):
        # A message prints as protobuf's text format.
        members["fleet_desc"] = str(members["fleet_desc"])
    description = members.get("fleet_desc")
    if isinstance(description, os.PathLike) or (
        isinstance(description, str) and "{" not in description and os.path.isfile(description)
    ):
        with open(description, "rb") as file:
            members["fleet_desc"] = file.read()
    return json.dumps(_to_json_value(members, 0), ensure_ascii=False).encode(errors="replace")
