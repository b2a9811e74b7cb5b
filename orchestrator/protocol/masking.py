"""Keep secrets out of what a run writes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

T = TypeVar("T")

_SHORTEST_SECRET = 4  # masking a value such as "1" would garble everything
# What a run is looked up and repeated by. Everything under any other key is masked, so a key that
# is added later is safe by default.
_NAMES = frozenset(
    (
        *("e", "cell", "matrix", "axes", "group", "groups", "groups_without_gpu", "worker", "log"),
        *("id", "nodeid", "subject", "module", "modules", "tests", "shared_fixtures", "uses"),
        *("separable_fixtures", "blamed_fixture"),
        *("activity", "outcome", "kind", "verdict", "options", "settings", "packages", "sources"),
        *("shards", "hash_seed", "source", "version", "python", "cuda_bindings"),
    )
)


def masked(text: str, secrets: Mapping[str, str]) -> str:
    """Replace each secret in a text. `secrets` maps a value to what stands for it."""
    for value in sorted(secrets, key=len, reverse=True):
        if len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, secrets[value])
    return text


def without_secrets(event: T, secrets: Mapping[str, str]) -> T:
    """A copy of an event with the secrets masked in all but its names."""

    def clean(value: Any) -> Any:
        if isinstance(value, str):
            return masked(value, secrets)
        if isinstance(value, (list, tuple)):
            return [clean(item) for item in value]
        if isinstance(value, dict):
            return {key: item if key in _NAMES else clean(item) for key, item in value.items()}
        return value

    cleaned: T = clean(event) if secrets else event
    return cleaned
