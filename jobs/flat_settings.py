"""Settings under dotted names, and which of them differ."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any


def flat(
    tree: Mapping[str, Any], prefix: str = "", text: Callable[[Any], str] = str
) -> dict[str, str]:
    """As text, without those that are not set."""
    found: dict[str, str] = {}
    for name, value in tree.items():
        if isinstance(value, Mapping):
            found |= flat(value, f"{prefix}{name}.", text)
        elif value is not None:
            found[prefix + name] = text(value)
    return found


def differing(settings: Sequence[Mapping[str, str]]) -> list[str]:
    names = dict.fromkeys(name for each in settings for name in each)
    return [name for name in names if len({each.get(name) for each in settings}) > 1]
