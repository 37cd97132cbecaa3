"""The `GradScaler` of a job that trains in float16 under autocast."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from unified_ckpt.conventions import sections


def capture(scaler: Any) -> dict[str, Any]:
    """Its numbers under the names that all backends share, and its whole state for a scaler of its own class."""
    state = scaler.state_dict() if scaler is not None else {}
    if not state:
        return {}
    states = {_section_of(scaler): {"kind": type(scaler).__name__, "state": state}}
    if _has_torch_fields(state):
        states[sections.LOSS_SCALE] = sections.loss_scale_of_torch(state)
    return states


def restore(scaler: Any, states: Mapping[str, Any]) -> None:
    # One that is disabled has an empty state.
    if scaler is None or not (live := scaler.state_dict()):
        return
    own = states.get(_section_of(scaler))
    if own and own["kind"] == type(scaler).__name__:
        scaler.load_state_dict(own["state"])
    elif states.get(sections.LOSS_SCALE) and _has_torch_fields(live):
        scaler.load_state_dict(live | sections.loss_scale_for_torch(states[sections.LOSS_SCALE]))


def _section_of(scaler: Any) -> str:
    is_torchs = type(scaler).state_dict is torch.amp.GradScaler.state_dict
    return sections.GRAD_SCALER if is_torchs else sections.OWNED_SCALER


def _has_torch_fields(state: Mapping[str, Any]) -> bool:
    return "scale" in state and "_growth_tracker" in state
