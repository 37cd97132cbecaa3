"""What is remembered about a model from one save or load to the next. It lives and dies with the model."""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any

import torch

from unified_ckpt.errors import JobStateError

_ATTRIBUTE = "_unified_ckpt_record"


@dataclass(eq=False)
class ModelRecord:
    # While a load has begun and not succeeded: the hooks that keep the model's optimizers from stepping.
    half_loaded: list[Any] | None = None
    # The weights that such loads have begun to fill, and whether they have begun on the optimizer's state.
    half_filled: set[str] = field(default_factory=set)
    optimizer_half_filled: bool = False
    # As `Capture.plan_cache`.
    plan_cache: dict[str, Any] = field(default_factory=dict)
    # A digest of each `Setup` that the job was seen in, and whether it was first seen before its first step.
    setups: set[str] = field(default_factory=set)
    seen_from_start: bool = False
    # The parameters that needed gradients in any of those.
    ever_trainable: set[str] = field(default_factory=set)
    # By the name of each trained weight that has been looked at: whether this rank's part of it began finite.
    began_finite: dict[str, bool] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy or pickle of the model starts afresh, and opens where this package is not installed.
        return OrderedDict, ()


def record_of(module: torch.nn.Module) -> ModelRecord:
    attributes = vars(module)
    if not isinstance(attributes.get(_ATTRIBUTE), ModelRecord):
        attributes[_ATTRIBUTE] = ModelRecord()
    return attributes[_ATTRIBUTE]


def check_whole(module: torch.nn.Module) -> None:
    record = vars(module).get(_ATTRIBUTE)
    if isinstance(record, ModelRecord) and record.half_loaded is not None:
        raise JobStateError(
            "A load into this model stopped half way, so it holds a mix of two states. "
            "It cannot step or be saved until a load succeeds."
        )
