"""A trial's config as single values, each under a name like `optimizer/lr`."""

import numbers
from collections.abc import Mapping
from typing import Any

from syncd_ray.plain import plain


def leaves(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in tree.items():
        name = f"{prefix}{key}"
        found |= leaves(value, f"{name}/") if isinstance(value, dict) else {name: value}
    return found


def overlaid(config: dict[str, Any], values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """A copy with these values. Objects stay, since only their descriptions were kept."""
    mended = dict(config)
    for key, old in config.items():
        name = f"{prefix}{key}"
        if type(old) is dict:
            mended[key] = overlaid(old, values, f"{name}/")
        elif name in values and _is_data(old) and (new := values[name]) != plain(old):
            mended[key] = tuple(new) if isinstance(old, tuple) and isinstance(new, list) else new
    return mended


def _is_data(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_data, value))
    return value is None or isinstance(value, str | numbers.Real)
