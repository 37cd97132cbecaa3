"""A learning-rate scheduler's state, across jobs whose parameter groups are cut or ordered differently."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import xxhash


def capture(scheduler: Any, examples: Sequence[str | None]) -> dict[str, Any]:
    """`examples` names one parameter of each group, or None for an empty group."""
    return {"kind": type(scheduler).__name__, "state": scheduler.state_dict(), "groups": list(examples)}


def misfit(scheduler: Any, saved: dict[str, Any] | None) -> str | None:
    kind = type(scheduler).__name__
    if saved is None:
        return f"This job has a {kind}, and no scheduler state was saved."
    if saved.get("kind", kind) != kind:
        return f"A {saved['kind']} wrote the scheduler state, and this job has a {kind}."
    return None


def section_of(examples: Sequence[str | None]) -> str:
    return "scheduler/" + xxhash.xxh3_64_hexdigest(repr(list(examples)).encode())


def restore(scheduler: Any, states: dict[str, Any], examples: Sequence[str | None], group_of: dict[str, int]) -> None:
    first = states.get(section_of(examples), states["scheduler"])
    state, then = first["state"], first.get("groups")
    if then and examples:
        # A pipeline stage may have groups that the first did not, so each is looked for in all stages' states.
        saved = [first, *(other for name, other in states.items() if name.partition("/")[0] == "scheduler")]
        found = {
            group_of[name]: (other["state"], number)
            for other in reversed(saved)
            for number, name in enumerate(other["groups"])
            if name in group_of
        }
        if list(examples) != then:
            by_position = [(state, min(number, len(then) - 1)) for number in range(len(examples))]
            picks = [found.get(group_of.get(name or "", -1), other) for name, other in zip(examples, by_position)]
            state = _regrouped(state, picks, len(then))
    scheduler.load_state_dict(state)


def _regrouped(state: Any, picks: list[tuple[Any, int]], count: int) -> Any:
    """Schedulers keep one value a group in plain lists, such as `base_lrs`. A pick is a state and a group of it."""
    if not isinstance(state, dict):
        return state
    changed = dict(state)
    for key, value in state.items():
        if key == "_schedulers":
            changed[key] = [
                _regrouped(inner, [(other[key][index], number) for other, number in picks], count)
                for index, inner in enumerate(value)
            ]
        elif isinstance(value, list) and len(value) == count and "milestone" not in key:
            changed[key] = [other[key][number] for other, number in picks]
    return changed
