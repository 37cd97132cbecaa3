"""Tensors that a model splits by hand: Megatron's attributes, and the user's rules for what those cannot say."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from unified_ckpt.adapters.sharding import Block, Cut
from unified_ckpt.conventions.wrappers import plain_name
from unified_ckpt.errors import OptionError, UnsupportedError, some
from unified_ckpt.geometry import Box, Shape

# Kept on modules, since a deep copy or a cast of a model drops the attributes of its tensors.
_RULES, _PLACE = "_unified_splits", "_unified_place"


@dataclass(frozen=True)
class Split:
    """How a tensor is shared among the tensor-parallel ranks. `Split()` says that each holds all of it.

    dim: the dimension that is cut into equal shares, in rank order.
    blocks: for fused weights, the number of equal blocks along `dim` or their whole sizes. Each is cut on its own.
    size: the true extent along `dim`. What the ranks hold beyond it is padding.
    only_rank: the one rank whose copy is used. The others' are padding.
    """

    dim: int | None = None
    blocks: int | Sequence[int] = 1
    size: int | None = None
    only_rank: int | None = None

    def __post_init__(self) -> None:
        blocks = list(self.blocks) or [0] if isinstance(self.blocks, Sequence) else [self.blocks]
        counts = [*blocks, 1 if self.size is None else self.size]
        numbers = [*counts, self.dim or 0, self.only_rank or 0]
        if any(type(number) is not int for number in numbers) or min(counts) < 1 or (self.only_rank or 0) < 0:
            raise OptionError(f"Bad {self}: expected whole numbers, and positive ones for blocks and size.")
        given = (self.blocks != 1) + (self.size is not None)
        if given > (self.dim is not None) or None not in (self.dim, self.only_rank):
            raise OptionError(f"Bad {self}: give `dim` with at most one of `blocks` and `size`, or `only_rank` alone.")


class Place(NamedTuple):
    """This rank among those that share the split tensors."""

    rank: int = 0
    size: int = 1
    first: int = 0


def declare_splits(model: torch.nn.Module, rules: Mapping[str, Split], group: Any = None) -> None:
    """Say how a hand-split model's tensors are cut. Names may hold `*`, and the first rule that matches counts.

    `group` is the tensor-parallel process group. A DeepSpeed engine needs none: its `mpu` has it.
    """
    for pattern, rule in rules.items():
        if not isinstance(rule, Split):
            raise OptionError(f"Bad value {rule!r} for {pattern!r} in declare_splits(): expected a Split.")
    tensors = [
        (plain_name(f"{prefix}.{attribute}".lstrip(".")), module, attribute)
        for prefix, module in model.named_modules(remove_duplicate=False)
        for attribute in (*module._parameters, *module._buffers)
    ]
    matched = {pattern: [entry for entry in tensors if fnmatchcase(entry[0], pattern)] for pattern in rules}
    # A pipeline stage sees only its own layers.
    if (unused := [pattern for pattern in rules if not matched[pattern]]) and getattr(model, "num_stages", 1) == 1:
        raise OptionError(f"{some(unused)} in declare_splits() matches none of {some(name for name, *_ in tensors)}.")
    for pattern in reversed(list(rules)):
        for _, module, attribute in matched[pattern]:
            vars(module).setdefault(_RULES, {})[attribute] = rules[pattern]
    if group is not None:
        vars(model)[_PLACE] = Place(dist.get_rank(group), dist.get_world_size(group), dist.get_global_rank(group, 0))


def place_of(model: torch.nn.Module) -> Place | None:
    return next((vars(module)[_PLACE] for module in model.modules() if _PLACE in vars(module)), None)


def rules_of(model: torch.nn.Module) -> dict[int, Split]:
    """The declared rules, by the id of the tensor."""
    return {
        id(tensor): rule
        for module in model.modules()
        for attribute, rule in vars(module).get(_RULES, {}).items()
        if (tensor := getattr(module, attribute, None)) is not None
    }


def is_marked(tensor: torch.Tensor) -> bool:
    return bool(getattr(tensor, "tensor_model_parallel", False) or getattr(tensor, "model_parallel", False))


def refuse_unmarked_biases(model: torch.nn.Module, rules: Mapping[int, Split]) -> None:
    """A split bias that starts at zero looks like a replica until it has trained, so it has to be declared."""
    for name, module in model.named_modules():
        weight, bias = module._parameters.get("weight"), module._parameters.get("bias")
        if weight is None or bias is None or id(bias) in rules or is_marked(bias):
            continue
        rule = rules.get(id(weight))
        dim = rule.dim if rule else getattr(weight, "partition_dim", None) if is_marked(weight) else None
        if dim == 0 and tuple(getattr(bias, "ds_shape", bias.shape)) == getattr(weight, "ds_shape", weight.shape)[:1]:
            raise _unknown(plain_name(f"{name}.bias".lstrip(".")), "its weight is split by rows, and it has no mark")


def cut(name: str, tensor: torch.Tensor, shape: Shape, rule: Split | None, place: Place | None) -> Cut:
    if place is None:
        if (rule or is_marked(tensor)) and dist.is_initialized() and dist.get_world_size() > 1:
            raise UnsupportedError(
                f"Cannot store {name}: it is split, but not known among which ranks. "
                "Call unified_ckpt.declare_splits(model, rules, group=tensor_parallel_group); the rules may be empty."
            )
        place = Place()
    if rule is None and place.size > 1 and is_marked(tensor):
        dim = getattr(tensor, "partition_dim", -1)
        if dim < 0:  # Megatron's way to say none
            raise _unknown(name, "it is marked as tensor-parallel, and has no partition_dim")
        rule = Split(dim, getattr(tensor, "partition_stride", 1))
    if rule is None or (rule.dim is None and rule.only_rank in (None, place.rank)):
        return Cut.whole(name, shape)
    if rule.only_rank is not None and rule.only_rank < place.size and shape:
        nothing = Box.whole((0,) * len(shape))
        return Cut(shape, (Block(name, shape, nothing, nothing),))
    misfit = UnsupportedError(f"{rule} does not fit {name}: each of {place.size} ranks holds {shape} of it.")
    if rule.dim is None or not -len(shape) <= rule.dim < len(shape):
        raise misfit
    dim = rule.dim % len(shape)
    total = shape[dim] * place.size
    blocks = rule.blocks if isinstance(rule.blocks, Sequence) else [total // rule.blocks] * rule.blocks
    extent = rule.size or total
    if sum(blocks) != total or extent > total or any(block % place.size for block in blocks):
        raise misfit
    spans, start = [], 0
    for block in blocks:
        width = block // place.size
        spans.append(range(extent)[start + place.rank * width :][:width])
        start += block
    return Cut.of_spans(name, (*shape[:dim], extent, *shape[dim + 1 :]), {dim: spans})._replace(shape=shape)


def _unknown(name: str, reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"Cannot tell how {name} is split: {reason}. Say so with "
        f'unified_ckpt.declare_splits(model, {{"{name}": unified_ckpt.Split(dim=...)}}), or Split() for a replica.'
    )
