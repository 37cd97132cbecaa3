"""State that a checkpoint holds, and that a file of whole tensors by name has no place for."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from unified_ckpt.conventions import sections
from unified_ckpt.errors import some


def of_optimizer(states: Mapping[str, Any]) -> list[str]:
    """A sentence for each kind of such state, given the sections of small state."""
    found = []
    if by_rank := states.get(sections.RANK_OPTIMIZER):
        found.append(f"The optimizer's {some(by_rank['differences'])} differ among the ranks.")
    owned = states.get(sections.OWNED_OPTIMIZER, {})
    if owned.get("wholes"):
        found.append("The optimizer's state is kept as its own state_dict(), and not by parameter.")
    if extras := [key for entries in owned.get("extras", ()) for key in entries]:
        found.append(f"The optimizer adds {some(extras)} to its state_dict().")
    if owned.get("unnamed"):
        found.append(f"The optimizer also steps {some(owned['unnamed'])}, which the model does not have.")
    if owned.get("schedulers"):
        found.append("The optimizer has a scheduler for each layer.")
    return found


def of_weights(states: Mapping[str, Any]) -> list[str]:
    found = []
    if differing := states.get(sections.REPLICAS):
        found.append(f"The ranks' copies of {some(differing)} differ.")
    if sparse := sections.names_under(sections.OWNED_SPARSE, states):
        found.append(f"The model has sparse buffers: {some(sparse)}.")
    if added := sections.names_under(sections.OWNED_MODULE, states):
        found.append(f"{some(name or 'The model' for name in added)} adds entries of its own to its state_dict().")
    return found


def warning(file: str, omitted: list[str]) -> str:
    return f"{' '.join(omitted)} {file} has no place for that, and holds only one set of tensors for each parameter."
