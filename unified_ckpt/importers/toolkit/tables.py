"""Model-parallel checkpoints, given a table of how their program splits each tensor and what Transformers calls it."""

from __future__ import annotations

import difflib
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from unified_ckpt.conventions import sections
from unified_ckpt.conventions.optimizers import merge_groups
from unified_ckpt.errors import OptionError, UnsupportedError, some
from unified_ckpt.importers.toolkit import lazy
from unified_ckpt.importers.toolkit.base import Imported
from unified_ckpt.importers.toolkit.lazy import Lazy
from unified_ckpt.importers.toolkit.state import Named, Weight, precision, publish, same_start, same_values

# The section that names the program and keeps what is known of its model. `convert` carries it along.
ORIGIN = "origin"
FACTS = {
    "vocab_size": "the size of the vocabulary without its padding",
    "padded_vocab_size": "the size to which the job that loads pads the vocabulary",
    "heads": "the number of attention heads",
    "norm_epsilon": "the epsilon of the norm layers",
    "rope_theta": "the base of the rotary embedding",
    "down_projection": "which of w2 and w3 is the MLP's down projection (w3 up to InternLM 0.2.3, then w2)",
}


class Rule(NamedTuple):
    """How a program splits one tensor among its tensor-parallel ranks."""

    # What Transformers calls it, or each of its blocks. Nothing, if the model class has no such tensor.
    targets: str = ""
    # The dimension along which the tensor-parallel ranks' shards join. None, if each has all of it.
    dim: int | None = None
    # A fused tensor's shard is this many equal blocks, and each block joins on its own.
    blocks: int = 1
    # As for the bias of a row-parallel layer, which is added once.
    first_rank_only: bool = False


# By name. In names and targets, {n} stands for a number and {p} for "weight" or "bias".
Table = Mapping[str, Rule]


def lookup(table: Table, name: str) -> tuple[Rule, dict[str, str]]:
    """The rule for a tensor, and what {n} and {p} stand for in its name."""
    for template, rule in table.items():
        pattern = template.replace(".", r"\.").format(n=r"(?P<n>\d+)", p="(?P<p>weight|bias)")
        if match := re.fullmatch(pattern, name):
            return rule, match.groupdict()
    raise UnsupportedError(f"It is not known how {name} is split, so this model cannot be imported.")


def with_given(facts: Mapping[str, Any], path: str, recorded: Mapping[str, Any]) -> dict[str, Any]:
    """What the files record, and what the user adds. The user may not contradict them."""
    known = {name: value for name, value in recorded.items() if value is not None}
    for name, text in facts.items():
        if name == "config":
            continue
        if name not in FACTS:
            near = difflib.get_close_matches(name, FACTS, n=1) or FACTS
            raise OptionError(f"Unknown fact {name!r}: expected {some(near, 9)}.")
        value = _parsed(name, str(text).strip())
        if known.setdefault(name, value) != value:
            raise OptionError(f"{path} records {name} as {known[name]}, not {value}. Leave that fact out.")
    return known


def _parsed(name: str, text: str) -> Any:
    if name == "down_projection":
        if text not in ("w2", "w3"):
            raise OptionError(f"Bad value {text!r} for {name}: expected w2 or w3.")
        return text
    kind: type = float if name in ("norm_epsilon", "rope_theta") else int
    try:
        if 0 < kind(text) < float("inf"):
            return kind(text)
    except ValueError:
        pass
    raise OptionError(f"Bad value {text!r} for {name}: expected a positive {kind.__name__}.")


def require(path: str, known: Mapping[str, Any], *names: str) -> None:
    if missing := [name for name in names if name not in known]:
        raise OptionError(
            f"The files of {path} do not record {', or '.join(FACTS[name] for name in missing)}. "
            f"Pass {' '.join(f'--fact {name}=VALUE' for name in missing)}."
        )


def refuse_others(source: Imported, found: Sequence[str], expected: Sequence[str], layout: str) -> None:
    if extra := sorted(set(found) - set(expected)):
        raise source.mixed(f"{layout} has no {some(extra)}.")


def require_just(source: Imported, found: Sequence[str], expected: Sequence[str], layout: str) -> None:
    source.load_all(sorted(set(expected) - set(found)))  # names all that are missing
    refuse_others(source, found, expected, layout)


def check_masters(source: Imported, pairs: Sequence[tuple[str, str, Lazy, Lazy]]) -> None:
    """Files carry no mark of their save, but a weight is its master, cast down. Takes (file, name, master, weight)."""
    mine = pairs[source.comm.rank :: source.comm.size]
    same = source.each(lambda pair: same_start(*pair[2:]), mine)
    if stale := source.comm.union([pair[:2] for pair, agrees in zip(mine, same) if not agrees]):
        raise source.mixed(
            f"the weights and the optimizer's masters disagree on {some(f'{name} in {file}' for file, name in stale)}."
        )


def joined_groups(stages: Sequence[list[dict[str, Any]]]) -> list[dict[str, Any]]:
    """Each rank's groups as the whole model's. Groups are told apart by settings, since a stage may lack some."""
    labelled = []
    for stage in sorted(stages, key=len, reverse=True):
        settings = [repr({**group, "params": []}) for group in stage]
        # Groups of one stage stay apart even if their settings are equal.
        labelled += [(settings[:number].count(settings[number]), group) for number, group in enumerate(stage)]
    return merge_groups(labelled)


def merge(source: Imported, table: Table, ranks: Sequence[Named]) -> Named:
    """The whole model, from what each tensor-parallel rank held over all stages."""
    whole = Named()
    drifts: dict[str, float] = {}
    names = list(dict.fromkeys(name for rank in ranks for name in rank.weights))
    merged = source.each(lambda name: _merged(source, name, lookup(table, name)[0], ranks, drifts), names)
    for name, (weight, state) in zip(names, merged):
        whole.weights[name], whole.state[name] = weight, state
    if drifts:
        worst = sorted(drifts, key=lambda label: (label not in whole.weights, -drifts[label], label))
        source.note(
            f"The tensor-parallel ranks' copies of {len(drifts)} tensors had drifted apart, and are averaged: "
            f"{some((f'{label} by up to {drifts[label]:.3g}' for label in worst), 3)}."
        )
    return whole


def _merged(
    source: Imported, name: str, rule: Rule, ranks: Sequence[Named], drifts: dict[str, float]
) -> tuple[Weight, dict[str, Any]]:
    """One weight and its state. `drifts` gets the largest gap of each tensor whose copies differ."""
    holders = ranks[:1] if rule.first_rank_only else ranks
    if odd := [number for number, rank in enumerate(ranks) if (name in rank.weights) != (number < len(holders))]:
        fault = "should not have" if name in ranks[odd[0]].weights else "lacks"
        raise source.mixed(f"tensor-parallel rank {odd[0]} {fault} {name}.")

    def joined(label: str, shards: list[Lazy]) -> Lazy:
        forms = {f"tensor-parallel rank {n}": (shard.shape, shard.dtype) for n, shard in enumerate(shards)}
        if len(set(forms.values())) > 1:
            source.require_same(f"the shard of {label}", forms)
        if rule.dim is not None:
            # All ranks' first blocks, then all their second ones, and so on.
            by_block = zip(*(chunks(shard, rule) for shard in shards))
            return lazy.cat([piece for block in by_block for piece in block], rule.dim)
        if all(same_values(shard, shards[0]) for shard in shards[1:]):
            return shards[0]
        values = torch.stack([shard.read().float() for shard in shards])
        drifts[label] = (values.amax(0) - values.amin(0)).max().item()
        return lazy.mean(shards)

    first, state = ranks[0].weights[name], dict(ranks[0].state.get(name, {}))
    weight = joined(name, [rank.weights[name].tensor for rank in holders])
    for slot in [slot for slot, value in state.items() if isinstance(value, Lazy) and slot != "step"]:
        state[slot] = joined(f"{slot} of {name}", [rank.state[name][slot] for rank in holders])
    return Weight(weight, first.role, first.training_dtype or first.tensor.dtype), state


def chunks(tensor: Lazy, rule: Rule) -> list[Lazy]:
    size = tensor.shape[rule.dim or 0] // rule.blocks
    return [tensor.narrow(rule.dim or 0, number * size, size) for number in range(rule.blocks)]


def finish(source: Imported, whole: Named, program: str, sizes: Mapping[str, int], known: dict[str, Any]) -> None:
    """Publish a merged model. `sizes` are its parallel sizes, and `known` its facts."""
    trained = {name: weight for name, weight in whole.weights.items() if weight.role == "parameter"}
    if whole.groups is None:
        whole.groups = [{"params": list(trained)}]
        source.note("There are no optimizer files: the masters come from the weights, and the optimizer starts fresh.")
    first = next(iter(trained.values()))
    source.catalog.layout = {
        "backend": program,
        **precision(first.training_dtype or first.tensor.dtype),
        "model_parallel": " x ".join(f"{kind}{size}" for kind, size in sizes.items()),
    }
    source.sections[ORIGIN] = {
        "format": source.format,
        "facts": {k: v for k, v in known.items() if k != "padded_vocab_size"},
    }
    source.sections[sections.NOTES] = source.notes
    publish(source, whole)
