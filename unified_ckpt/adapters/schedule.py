"""A learning-rate scheduler's state, through its own `state_dict()` and `load_state_dict()`.

The job that loads may have its parameter groups cut or ordered differently. So each group is known by an example: the
name of one of its parameters, or None if it is empty.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import xxhash

from unified_ckpt.conventions import sections

Examples = Sequence[str | None]

# torch's default `state_dict()` lists all attributes, among them objects that the script builds again: an inner
# scheduler, a function, an optimizer. Each is stored as a dict with this one key, which holds its state or None.
_LIVE_OBJECT = "unified_ckpt.live_object"


class _SavedGroup(NamedTuple):
    """Where one parameter group's values are: in which saved state, and at which index of its lists."""

    state: Any
    index_in_state: int


def section_of(examples: Examples) -> str:
    """The section of a rank whose groups are not the first rank's, as in a later pipeline stage."""
    return f"{sections.SCHEDULER}/{xxhash.xxh3_64_hexdigest(repr(list(examples)).encode())}"


def capture(scheduler: Any, examples: Examples, section: str) -> dict[str, Any]:
    """The sections to save."""
    state = _as_data(scheduler.state_dict())
    captured: dict[str, Any] = {section: {"kind": type(scheduler).__name__, "state": state, "groups": list(examples)}}
    if any(_live_objects(state)):
        # A reader of format 1 would put the stored dicts in the objects' places.
        captured[sections.OWNED_SCHEDULER] = None
    return captured


def misfit(scheduler: Any, saved: dict[str, Any] | None) -> str | None:
    """Why the saved section cannot be given to this scheduler, if it cannot."""
    kind = type(scheduler).__name__
    if saved is None:
        return f"This job has a {kind}, and no scheduler state was saved."
    if (change := change_of_class(scheduler, saved)) and not _has_the_keys_of(scheduler.state_dict(), saved["state"]):
        return change
    held = set(_live_objects(saved["state"]))
    if held and (absent := held - set(_live_objects(_as_data(scheduler.state_dict())))):
        return f"The saved {kind} held a scheduler or a function at {min(absent)}, and this job's does not."
    return None


def change_of_class(scheduler: Any, saved: dict[str, Any]) -> str | None:
    kind = type(scheduler).__name__
    if saved.get("kind", kind) == kind:
        return None
    return f"A {saved['kind']} wrote the scheduler state, and this job has a {kind}."


def _has_the_keys_of(state: Any, saved: Any) -> bool:
    """DeepSpeed's schedulers all keep just their step, and people change from one to another for a decay phase."""
    return isinstance(state, dict) and isinstance(saved, dict) and state.keys() == saved.keys()


def restore(scheduler: Any, states: dict[str, Any], examples: Examples, group_of: dict[str, int]) -> None:
    """`examples` has the saved names, and `group_of` gives the saved optimizer's group for each saved name."""
    section = states.get(section_of(examples), states[sections.SCHEDULER])
    state, saved_examples = section["state"], section.get("groups")
    if saved_examples and examples and list(examples) != saved_examples:
        state = _regrouped(state, _saved_groups(section, states, examples, group_of), len(saved_examples))
    if any(_live_objects(state)):
        state = _with_live_objects(state, scheduler.state_dict())
    scheduler.load_state_dict(state)


def _saved_groups(
    section: dict[str, Any], states: dict[str, Any], examples: Examples, group_of: dict[str, int]
) -> list[_SavedGroup]:
    """For each of the job's groups, the saved one that its example was in, or else the one at its position."""
    # A pipeline stage may have groups that the first did not, so each is looked for in all stages' sections.
    of_all_stages = [other for name, other in states.items() if name.partition("/")[0] == sections.SCHEDULER]
    found: dict[int, _SavedGroup] = {}
    for other in (section, *of_all_stages):
        for index, name in enumerate(other["groups"]):
            if name in group_of:
                found.setdefault(group_of[name], _SavedGroup(other["state"], index))
    groups = []
    for position, name in enumerate(examples):
        by_position = _SavedGroup(section["state"], min(position, len(section["groups"]) - 1))
        groups.append(found.get(group_of[name], by_position) if name in group_of else by_position)
    return groups


def _regrouped(state: Any, groups: list[_SavedGroup], saved_count: int) -> Any:
    """Schedulers keep one value for each group in plain lists, such as `base_lrs`, and so do those inside them."""
    if type(state) is not dict:
        return state

    def within(groups: list[_SavedGroup], key: Any) -> list[_SavedGroup]:
        return [group._replace(state=group.state[key]) for group in groups]

    regrouped = dict(state)
    for key, value in state.items():
        if type(value) is dict:
            regrouped[key] = _regrouped(value, within(groups, key), saved_count)
        elif not isinstance(value, list) or "milestone" in str(key):
            continue
        elif "scheduler" in str(key):
            inner = within(groups, key)
            regrouped[key] = [_regrouped(item, within(inner, at), saved_count) for at, item in enumerate(value)]
        elif len(value) == saved_count:
            regrouped[key] = [group.state[key][group.index_in_state] for group in groups]
    return regrouped


def _as_data(value: Any) -> Any:
    if type(value) is dict:
        return {key: _as_data(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_as_data, value))
    if isinstance(value, torch.optim.Optimizer | functools.partial) or inspect.isroutine(value):
        return {_LIVE_OBJECT: None}
    if hasattr(value, "optimizer") and hasattr(value, "load_state_dict"):
        return {_LIVE_OBJECT: _as_data(value.state_dict())}
    return value


def _live_objects(data: Any, path: str = "state_dict()") -> Iterator[str]:
    """Where live objects stood."""
    if type(data) is dict:
        if _LIVE_OBJECT in data:
            yield path
        for key, item in data.items():
            yield from _live_objects(item, path if key == _LIVE_OBJECT else f"{path}[{key!r}]")
    elif type(data) in (list, tuple):
        for index, item in enumerate(data):
            yield from _live_objects(item, f"{path}[{index}]")


def _with_live_objects(data: Any, live: Any) -> Any:
    """The saved state with this job's objects in their places, each inner scheduler restored."""
    if not any(_live_objects(data)):
        return data
    if type(data) is not dict:
        return type(data)(map(_with_live_objects, data, live))
    if _LIVE_OBJECT not in data:
        return {key: _with_live_objects(item, live.get(key)) for key, item in data.items()}
    if data[_LIVE_OBJECT] is not None:
        live.load_state_dict(_with_live_objects(data[_LIVE_OBJECT], live.state_dict()))
    return live
