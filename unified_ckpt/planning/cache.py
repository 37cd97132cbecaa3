"""Plans that a model's next save can use again. Between two saves, as a rule, only the small state changes."""

from __future__ import annotations

import secrets
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from unified_ckpt.comm import RankGroup

T = TypeVar("T")


class _Cached(NamedTuple):
    inputs: Any
    # Equal on the ranks that made the plan together.
    token: str
    plan: Any


def reused(comm: RankGroup, cache: dict[str, Any], name: str, inputs: Any, make: Callable[[RankGroup], T]) -> T:
    """The plan of that name, which is made anew if any rank's inputs have changed. All ranks call."""
    inputs = (comm.rank, comm.size, inputs)
    last: _Cached | None = cache.get(name)
    token = last.token if last is not None and last.inputs == inputs else None
    if not comm.confirm(token, lambda tokens: tokens[0] is not None and len(set(tokens)) == 1):
        new_token = comm.unguessed.defer(secrets.token_hex(8), lambda tokens: tokens[0])
        plan = make(comm.unguessed)
        cache[name] = _Cached(inputs, new_token(), plan)
    return cache[name].plan
