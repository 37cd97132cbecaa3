"""What cannot be learnt about an optimizer by looking at its state.

A `kind` is the module and name of an optimizer's class, or "" where another program's files do not say.
"""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

# Settings that choose a kernel or label a group. They belong to the job that loads.
LOCAL_SETTINGS = frozenset(["params", "param_names", "name", "moe", "fused", "foreach", "capturable", "differentiable"])
# Settings that torch's schedulers add to a group.
SCHEDULE_SETTINGS = ("initial_lr", "max_lr", "min_lr")
# Settings that schedules move from step to step.
SCHEDULED = ("lr", "betas", "momentum")
# State of torch's optimizers that is one number, whatever the parameter's shape.
SCALAR_SLOTS = frozenset(["step", "mu_product", "eta", "mu"])

# By family. Where the files do not say which class wrote them, their state is all there is to go by.
NEEDED_STATE = {
    "adam": {"exp_avg", "exp_avg_sq"},
    "sgd": {"momentum_buffer"},
    "rmsprop": {"square_avg"},
}

# State that can look elementwise and is not: known by the class, or else by the names of its entries.
_OPAQUE_KINDS = re.compile(r"adafactor|[48]bit|bitsandbytes|lbfgs|shampoo", re.IGNORECASE)
OPAQUE_SLOTS = frozenset(["RMS", "variance", "row_var", "state1"])

# Running averages of the gradient, and of its square.
SIGNED_SLOTS = ("exp_avg", "momentum_buffer")
SQUARED_SLOTS = ("exp_avg_sq", "max_exp_avg_sq", "square_avg", "sum")
_ROUNDABLE_KINDS = re.compile(
    r"(torch\.optim|deepspeed|apex)\.(\w+\.)*(DeepSpeedCPU|Fused|CPU)?"
    r"([NR]?AdamW?|Lamb|SGD|RMSprop|Adagrad|Lion|Muon(WithAuxAdam)?)"
)


def family(kind: str) -> str:
    """Equal for classes that can continue each other's runs, such as AdamW, FusedAdam and DeepSpeedCPUAdam."""
    if is_opaque(kind):
        return kind
    class_name = kind.rpartition(".")[2]
    return re.sub(r"^(DeepSpeedCPU|Fused|CPU)|W$", "", class_name).lower()


def is_opaque(kind: str) -> bool:
    """Whether the state depends on how parameters are cut, whatever its shapes."""
    return bool(_OPAQUE_KINDS.search(kind))


def is_scratch(slot: object) -> bool:
    """DeepSpeed's `offload_states` leaves its host buffers among the state, and makes them anew if they are gone."""
    return slot in ("exp_avg_offload_buffer", "exp_avg_sq_offload_buffer")


def tolerates_rounding(kind: str) -> bool:
    """Others may take differences of their state, or keep weights in it. Imported state is judged by its names."""
    return not kind or bool(_ROUNDABLE_KINDS.fullmatch(kind))


def divides_moments(kind: str) -> bool:
    """Whether the update is the first moment over the second. DeepSpeed keeps a second of zeros for Lion."""
    return not kind.endswith("Lion")


def counts_once_a_group(kind: str) -> bool:
    """DeepSpeed's FusedAdam advances the step of a group's last parameter only, and uses it for all."""
    return kind.startswith("deepspeed.") and kind.endswith(".FusedAdam")


def may_count_once_a_group(group: Mapping[str, Any], states: Iterable[Mapping[str, Any]]) -> bool:
    """The same for files that name no class, by one group's settings and its parameters' states."""
    return "bias_correction" in group and all(type(state.get("step", 0)) is int for state in states)


def with_group_step(states: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The states of such a group, with the group's step in place of each that was never advanced."""
    step = max((state.get("step", 0) for state in states), default=0)
    return [state | {"step": step} if state.get("step") == 0 else state for state in states]


def merge_groups(labelled: Iterable[tuple[Hashable, Mapping[str, Any]]]) -> list[dict[str, Any]]:
    """Join parameter groups that have the same label and equal settings, in the order of their first appearance.

    Each group lists names under "params". A name stays in the first group that has it, and empty groups are dropped.
    """
    merged: dict[tuple[Hashable, str], dict[str, Any]] = {}
    seen: set[str] = set()
    for label, group in labelled:
        names = [name for name in dict.fromkeys(group["params"]) if name not in seen]
        seen.update(names)
        if names:
            settings = {**group, "params": []}
            merged.setdefault((label, repr(settings)), settings)["params"] += names
    return list(merged.values())
