"""A learning-rate scheduler's state, across jobs whose parameter groups are cut or ordered differently."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any


def capture(scheduler: Any, examples: Sequence[str | None]) -> dict[str, Any]:
    """`examples` names one parameter of each group, or None for an empty group."""
    return {"kind": type(scheduler).__name__, "state": scheduler.state_dict(), "groups": list(examples)}


def misfit(scheduler: Any, saved: dict[str, Any] | None) -> str | None:
    kind = type(scheduler).__name__
    if saved is None:
        return f"This job has a {kind}, and no scheduler state was saved. Load without it to restart the schedule."
    if saved.get("kind", kind) != kind:
        return f"A {saved['kind']} wrote the scheduler state, and this job has a {kind}."
    return None


def restore(scheduler: Any, saved: dict[str, Any], examples: Sequence[str | None], group_of: dict[str, int]) -> None:
    state, then = saved["state"], saved.get("groups")
    if then and examples:
        position = {group_of[name]: number for number, name in enumerate(then) if name in group_of}
        order = [position.get(group_of.get(name or "", -1), min(n, len(then) - 1)) for n, name in enumerate(examples)]
        state = _reordered(state, order, len(then))
    scheduler.load_state_dict(state)


def _reordered(state: Any, order: list[int], count: int) -> Any:
    """Schedulers keep one value a group in plain lists, such as `base_lrs`."""
    if not isinstance(state, dict) or order == list(range(count)):
        return state
    changed = dict(state)
    for key, value in state.items():
        if key == "_schedulers":
            changed[key] = [_reordered(inner, order, count) for inner in value]
        elif isinstance(value, list) and len(value) == count and "milestone" not in key:
            changed[key] = [value[number] for number in order]
    return changed
