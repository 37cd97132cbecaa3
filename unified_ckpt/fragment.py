"""What a checkpoint holds (named whole tensors) and what a rank holds (fragments of them)."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, NamedTuple, get_args

import torch

from unified_ckpt.geometry import Box, Shape, slabs

# The slots of a name.
WEIGHT = "weight"  # a parameter or buffer: the master, where there is one
WORKING = "working"  # the training-precision copy, only where it is not the cast master
MOMENT = "optimizer."  # prefix of elementwise optimizer state, such as "optimizer.exp_avg"
FIRST_MOMENT, SECOND_MOMENT = MOMENT + "exp_avg", MOMENT + "exp_avg_sq"
OPAQUE = "opaque."  # prefix of optimizer state that belongs to one particular cut
PACKED = OPAQUE + "packed"  # prefix of the tensors inside such state, where it is nested
RANK = OPAQUE + "rank"  # a tensor in a rank's own state dict
COPY = "copy"  # one rank's block of a parameter whose replicas differ
STATE = "state"  # a section of small state, as bytes

CUT = "cut-"  # prefix of the name of opaque state that belongs to a shard, and not to a whole parameter
OWNED = "owned/"  # prefix of the names of sections that a reader must not pass over
ANY_FROZEN = "*"  # among the omitted names: the files do not say which frozen parameters were left out

# An empty section. It says that another holds a type, such as a path, which a reader of format 1 takes for damage.
USES_PATHS = "uses_paths"

_CAST_AT_ONCE = 1 << 22  # elements

Role = Literal["parameter", "frozen", "buffer", "state"]
Precision = Literal["exact", "bf16", "int8", "int4"]


class Key(NamedTuple):
    """What a whole tensor is known by."""

    # As a rule, a parameter's or buffer's name in the unsharded model.
    name: str
    # Which of that name's tensors: one of the slots above.
    slot: str = WEIGHT

    def __str__(self) -> str:
        return f"{self.slot}/{self.name}"


def format_version(key: Key) -> int:
    """The oldest version of the format whose readers do right by a checkpoint that has this tensor."""
    if key.slot == STATE:
        return 2 if key.name == USES_PATHS or key.name.startswith(OWNED) else 1
    return 2 if key.slot == RANK or key.slot.startswith(PACKED) else 1


class TensorInfo(NamedTuple):
    """A whole tensor, without its values."""

    shape: Shape
    dtype: torch.dtype
    # What a weight is to the model. All other tensors are "state".
    role: Role = "state"
    # The dtype that the model computes in, where that is not `dtype`.
    training_dtype: torch.dtype | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass
class Fragment:
    """A box of a whole tensor, and a view of the live memory that holds it."""

    key: Key
    box: Box
    # It has the box's size. A save reads it, and a load fills it.
    data: torch.Tensor
    # The same box of the training-precision copy, when `data` is a master.
    working: torch.Tensor | None = None

    def view(self, box: Box) -> torch.Tensor:
        return self.data if box == self.box else self.data[box.slices(self.box)]


def cast_into(working: torch.Tensor, master: torch.Tensor) -> None:
    """Set a training-precision copy from its master."""
    if working.device == master.device:
        working.copy_(master)
        return
    # torch would cast an offloaded master on the CPU, which is many times slower than moving it first.
    whole = Box.whole(master.shape)
    for box in slabs(whole.size, _CAST_AT_ONCE):
        index = box.slices(whole)
        working[index].copy_(master[index].to(working.device))


@dataclass(frozen=True)
class Lossy:
    """What a checkpoint has lost of the job that was saved. It is false if that is nothing."""

    # Whether the weights were stored in training precision, in place of their fp32 masters.
    masters: bool = False
    # The coarsest that the optimizer's moments have been stored in.
    optimizer_precision: Precision = "exact"

    def __bool__(self) -> bool:
        return self != Lossy()

    def __str__(self) -> str:
        rounded = self.optimizer_precision != "exact"
        lost = ["the master weights were left out"] * self.masters
        return " and ".join(lost + [f"the optimizer state was rounded to {self.optimizer_precision}"] * rounded)

    def options(self) -> dict[str, Any]:
        """The options that make a save lose this, or none."""
        return (
            {"save_master_weights": not self.masters, "optimizer_precision": self.optimizer_precision} if self else {}
        )

    def rounded_to(self, precision: Precision) -> Lossy:
        """Storing values more finely than before does not bring them back."""
        coarsest = max(self.optimizer_precision, precision, key=get_args(Precision).index)
        return replace(self, optimizer_precision=coarsest)


@dataclass(frozen=True)
class Finiteness:
    """The tensors of one model in which a save found NaN or infinite values, by their weights' names."""

    MOST_NAMES: ClassVar[int] = 3

    # Trained weights that began finite, and optimizer moments. Beyond `MOST_NAMES`, only one more is listed.
    diverged: tuple[str, ...] = ()
    moments: tuple[str, ...] = ()
    # All trained weights that began so.
    from_start: tuple[str, ...] = ()

    def describe(self) -> str:
        """The worse finding, as a clause."""
        names = self.diverged or self.moments
        listed = ", ".join(names[: self.MOST_NAMES]) + (" and more" if names[self.MOST_NAMES :] else "")
        return f"there are NaN or infinite values in {'' if self.diverged else 'the moments of '}{listed}"


@dataclass
class Catalog:
    """The whole tensors of a job or a checkpoint, whatever their cut."""

    tensors: dict[Key, TensorInfo] = field(default_factory=dict)
    # From a tied weight's other names to the one that it is listed under.
    aliases: dict[str, str] = field(default_factory=dict)
    # Frozen parameters that were left out on purpose.
    omitted: set[str] = field(default_factory=set)
    # The optimizer steps done, where the job counts them.
    step: int | None = None
    # The number of ranks.
    world_size: int = 1
    # How the job was laid out, in its adapter's words.
    layout: dict[str, str] = field(default_factory=dict)
    lossy: Lossy = Lossy()
    # Of a save: the names of which ranks hold different copies, where they would be expected to hold equal ones.
    by_rank: set[str] = field(default_factory=set)
    # Of a live job: the names under which earlier releases saved some of its tensors.
    former_names: dict[str, str] = field(default_factory=dict)

    @property
    def grid(self) -> str | None:
        """A label that is equal in jobs whose ranks divide the model alike, or None if they do not divide it."""
        return self.layout.get("model_parallel")

    def weights(self) -> dict[str, TensorInfo]:
        return {key.name: info for key, info in self.tensors.items() if key.slot == WEIGHT}

    def slots(self, prefix: str) -> dict[str, list[str]]:
        """For each name, what follows `prefix` in its slots."""
        found: dict[str, list[str]] = {}
        for name, slot in self.tensors:
            if slot.startswith(prefix):
                found.setdefault(name, []).append(slot.removeprefix(prefix))
        return found


@dataclass
class OptimizerInfo:
    """An optimizer's small state, by parameter name."""

    # The module and name of the class that steps, or "" where the files do not say.
    kind: str = ""
    # Each group's settings, with its parameters' names in their original order under "params".
    groups: list[dict[str, Any]] = field(default_factory=list)
    # For each parameter that has any, its `step` and other scalars.
    scalars: dict[str, dict[str, Any]] = field(default_factory=dict)
    # Parameters whose state is not elementwise, with the names of that state.
    opaque_names: dict[str, list[str]] = field(default_factory=dict)
    # For each cut of those parameters, the values that are not stored as tensors. They may be packed.
    opaque_values: dict[str, dict[str, Any]] = field(default_factory=dict)
    # Entries of the optimizer's state that belong to no parameter, such as MADGRAD's step count.
    shared: dict[str, Any] = field(default_factory=dict)

    def group_of(self) -> dict[str, int]:
        return {name: index for index, group in enumerate(self.groups) for name in group["params"]}


@dataclass
class Capture:
    """One rank's share of a job at one instant."""

    # The whole tensors of which this rank holds any part, and those parts.
    catalog: Catalog
    fragments: list[Fragment]
    # This rank's values. None if no optimizer is saved.
    optimizer: OptimizerInfo | None = None
    # Small state by section: scheduler, counters, RNG, client state.
    states: dict[str, Any] = field(default_factory=dict)
    # The names for which this rank holds some of the optimizer's state.
    optimizer_held: set[str] = field(default_factory=set)
    # Names the cuts of the tensors that this rank steps. Called only if the ranks' optimizers differ.
    optimizer_cuts: Callable[[], list[str]] = list
    # The trained weights of which this rank's part began with values that are not finite.
    began_not_finite: set[str] = field(default_factory=set)
    # Where planning keeps what the next save of the same model can use again.
    plan_cache: dict[str, Any] = field(default_factory=dict)
