"""A step's folder as InternLM's checkpoint manager writes it."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection
from typing import Any

import torch

from unified_ckpt.conventions import sections
from unified_ckpt.errors import UnsupportedError
from unified_ckpt.fragment import Catalog
from unified_ckpt.importers.toolkit import tables
from unified_ckpt.importers.toolkit.base import Imported
from unified_ckpt.importers.toolkit.lazy import Lazy
from unified_ckpt.importers.toolkit.pickles import fields, plain
from unified_ckpt.importers.toolkit.state import Named, Weight
from unified_ckpt.importers.toolkit.tables import Rule, Table

MODEL_FILE = re.compile(r"model_tp(\d+)_pp(\d+)\.pt")
OPTIMIZER_FILE = re.compile(r"optimizer_tp(\d+)_pp(\d+)_zo(\d+)\.pt")
# An interleaved stage puts the chunk's number first. Block numbers start at 0 in each chunk of each stage.
_NAME = re.compile(r"(?:(\d+)\.)?(?:model\.)?(?:blocks\.(\d+)\.)?(.*)")
FIRST_BLOCK = 0
TIES: dict[str, str] = {}
NEEDS = ()
_SMALL_FILES = ("model_config.pt", "context.pt", "schedulder.pt", "sampler.pt")  # sic

# One model file's parameters in their stored order, under the names of the unsplit model.
Stage = dict[str, Lazy]


def recognises(names: Collection[str]) -> bool:
    return any(MODEL_FILE.fullmatch(name) or OPTIMIZER_FILE.fullmatch(name) for name in names)


def table(known: dict[str, Any]) -> Table:
    down = known.get("down_projection", "w3")
    layer = "model.layers.{n}."
    block = {
        "mixer.Wqkv.{p}": Rule(" ".join(f"{layer}self_attn.{x}_proj.{{p}}" for x in "qkv"), 0, blocks=3),
        "mixer.out_proj.weight": Rule(layer + "self_attn.o_proj.weight", 1),
        "mixer.out_proj.bias": Rule(layer + "self_attn.o_proj.bias", first_rank_only=True),
        "norm1.{p}": Rule(layer + "input_layernorm.{p}"),
        "norm2.{p}": Rule(layer + "post_attention_layernorm.{p}"),
        "mlp.w1.weight": Rule(layer + "mlp.gate_proj.weight", 0),
        f"mlp.{'w2' if down == 'w3' else 'w3'}.weight": Rule(layer + "mlp.up_proj.weight", 0),
        f"mlp.{down}.weight": Rule(layer + "mlp.down_proj.weight", 1),
        "mlp.fc1.weight": Rule("", 0),
        "mlp.fc2.weight": Rule("", 1),
    }
    return {
        "model.embedding.weight": Rule("model.embed_tokens.weight", 1),
        "model.embedding.word_embeddings.weight": Rule("model.embed_tokens.weight", 0),
        **{"model.blocks.{n}." + name: rule for name, rule in block.items()},
        "model.norm.{p}": Rule("model.norm.{p}"),
        "model.head.weight": Rule() if known["reward"] else Rule("lm_head.weight", 0),
    }


def read(source: Imported, names: Collection[str]) -> None:
    present = [name for name in _SMALL_FILES if name in names]
    small = dict(zip(present, map(fields, source.load_all(present))))
    saved = _read_models(source, names)
    tp, pp = (size + 1 for size in max(saved))
    stages = _renumbered(source, saved, small.get("model_config.pt", {}).get("num_layers"))
    known = _facts(source, saved, stages, small.get("model_config.pt", {}))
    ranks = [Named() for _ in range(tp)]
    for (rank, _), stage in stages.items():
        ranks[rank].weights |= {name: Weight(tensor) for name, tensor in stage.items()}
    groups, shards = _read_optimizers(source, names, stages, ranks)
    whole = tables.merge(source, table(known), ranks)
    whole.groups = groups
    _add_progress(source, names, small, whole)
    worlds = [int(match[1]) for name in names if (match := re.match(r"gpus-(\d+)_", name))]
    source.catalog.world_size = max(worlds, default=tp * pp * max(shards, 1))
    tables.finish(source, whole, "InternLM", {"TP": tp, "PP": pp} | ({"ZeRO": shards} if shards else {}), known)


def _model_file(place: tuple[int, int]) -> str:
    return "model_tp{}_pp{}.pt".format(*place)


def _read_models(source: Imported, names: Collection[str]) -> dict[tuple[int, int], dict[str, Lazy]]:
    """By tensor-parallel rank and stage. The names of the files give the sizes, and their contents confirm them."""
    named = [match for name in names if (match := MODEL_FILE.fullmatch(name) or OPTIMIZER_FILE.fullmatch(name))]
    tp, pp = (max(int(match[axis]) for match in named) + 1 for axis in (1, 2))
    places = list(itertools.product(range(tp), range(pp)))
    saved = dict(zip(places, source.load_all([_model_file(place) for place in places])))
    sizes = {
        _model_file(place): tensor.shape[0] // tensor.shape[1]
        for place, tensors in saved.items()
        for name, tensor in tensors.items()
        if name.endswith("mixer.out_proj.weight")
    }
    if not sizes:
        raise UnsupportedError(f"{source.path} holds another model than InternLM, such as InternLM2: not supported.")
    source.require_same("the tensor-parallel size", sizes)
    size = next(iter(sizes.values()))
    ends = [p for p in range(pp) if any(name.endswith("head.weight") for name in saved[0, p])] or [pp]
    expected = [_model_file(place) for place in itertools.product(range(size), range(ends[0] + 1))]
    tables.require_just(source, [_model_file(place) for place in places], expected, f"TP{size} x PP{ends[0] + 1}")
    return saved


def _renumbered(
    source: Imported, saved: dict[tuple[int, int], dict[str, Lazy]], layers: int | None
) -> dict[tuple[int, int], Stage]:
    """Each file's parameters, with the blocks numbered through the whole model."""
    parsed = {key: match.groups() for tensors in saved.values() for key in tensors if (match := _NAME.fullmatch(key))}
    # The model runs through chunk 0 of every stage, then through chunk 1.
    blocks = set()
    for (_, stage), tensors in saved.items():
        for chunk, block, _ in (parsed[key] for key in tensors):
            if block:
                blocks.add((int(chunk or 0), stage, int(block)))
    numbers = {block: number for number, block in enumerate(sorted(blocks))}
    if layers is not None:
        source.require_same("the number of layers", {"model_config.pt": layers, "the model files": len(numbers)})

    def name(key: str, stage: int) -> str:
        chunk, block, rest = parsed[key]
        return f"model.blocks.{numbers[int(chunk or 0), stage, int(block)]}.{rest}" if block else f"model.{rest}"

    return {
        place: {name(key, place[1]): tensor for key, tensor in tensors.items() if not key.endswith(".inv_freq")}
        for place, tensors in saved.items()
    }


def _facts(
    source: Imported, saved: dict[Any, dict[str, Lazy]], stages: dict[Any, Stage], config: dict[str, Any]
) -> dict[str, Any]:
    first = stages[0, 0]
    hidden = first["model.blocks.0.norm1.weight"].shape[0]
    rates = next((tensor.read() for key, tensor in saved[0, 0].items() if key.endswith(".inv_freq")), None)
    gate, second = (first.get(f"model.blocks.0.mlp.{name}.weight") for name in ("w1", "w2"))
    recorded = {
        "heads": config.get("num_attention_heads") or (None if rates is None else hidden // (2 * len(rates))),
        "norm_epsilon": config.get("layer_norm_epsilon"),
        "rope_theta": config.get("rope_base"),
        # A reward model's head is one row, which each rank has.
        "reward": stages[0, max(stages)[1]]["model.head.weight"].shape[0] == 1,
    }
    if gate and second and gate.shape[0] != hidden:
        recorded["down_projection"] = "w3" if second.shape == gate.shape else "w2"
    known = tables.with_given(source.facts, source.path, recorded)
    if gate:
        tables.require(source.path, known, "down_projection")
    # Releases that save the frequencies have no setting for their base. In 16 bits they can only confirm it.
    usual = None if rates is None else 1e4 ** -(torch.arange(len(rates), device="cpu") / len(rates))
    if rates is None or torch.allclose(rates.float(), usual, rtol=0.01, atol=0):  # type: ignore[arg-type]
        known.setdefault("rope_theta", 1e4)
    return known


def _read_optimizers(
    source: Imported, names: Collection[str], stages: dict[tuple[int, int], Stage], ranks: list[Named]
) -> tuple[list[dict[str, Any]] | None, int]:
    """Put masters and state into `ranks`. Returns the groups and the ZeRO size."""
    found = sorted(name for name in names if OPTIMIZER_FILE.fullmatch(name))
    if not found:
        return None, 0
    saved = dict(zip(found, source.load_all(found)))
    plans = {file: content["zero_devide_optim_plan"] for file, content in saved.items()}  # sic
    grid = _optimizer_grid(source, plans, stages)
    steps, pairs, groups = {}, [], []
    for place, row in grid.items():
        source.require_same("the ZeRO plan", {file: plans[file] for file in row})
        number, owned = _owners(source, row[0], plans[row[0]], _model_file(place), stages[place])
        for file, mine in zip(row, owned):
            optimizer = saved[file]["base_optim_states"]
            group = optimizer["param_groups"][number]
            groups.append([{**group, "params": list(stages[place])}])
            if not mine:
                continue
            master, state = saved[file]["flat_fp32_weights"][number], optimizer["state"].get(group["params"][0], {})
            starts = list(itertools.accumulate((stages[place][name].numel for name in mine), initial=0))
            source.require_same("the number of masters", {file: master.numel, "its plan": starts[-1]})
            steps[file] = state.get("step")
            for name, start in zip(mine, starts):
                weight, rank = stages[place][name], ranks[place[0]]
                rank.weights[name] = Weight(master.take(start, weight.shape), "parameter", weight.dtype)
                rank.state[name] = {s: v if s == "step" else v.take(start, weight.shape) for s, v in state.items()}
                pairs.append((f"{_model_file(place)} and {file}", name, rank.weights[name].tensor, weight))
    source.require_same("the optimizer's step", steps)
    tables.check_masters(source, pairs)
    if scaler := saved[found[0]].get("grad_scaler"):
        source.sections[sections.LOSS_SCALE] = sections.loss_scale(
            float(plain(scaler["_scale"])), scaler["_growth_step"]
        )
    return tables.joined_groups(groups), len(grid[0, 0])


def _optimizer_grid(source: Imported, plans: dict[str, Any], places: Collection[Any]) -> dict[Any, list[str]]:
    """The files of each tensor-parallel rank and stage, which must be just those that `plans` came from."""
    source.require_same("the ZeRO size", {file: len(plan[0]) for file, plan in plans.items()})
    shards = len(next(iter(plans.values()))[0])
    grid = {place: ["optimizer_tp{}_pp{}_zo{}.pt".format(*place, z) for z in range(shards)] for place in places}
    tables.require_just(source, list(plans), [file for row in grid.values() for file in row], f"ZeRO{shards}")
    return grid


def _owners(source: Imported, file: str, plan: list[Any], model: str, stage: Stage) -> tuple[int, list[list[str]]]:
    """The group that has parameters, and each ZeRO rank's. An id is a place among them by size, then a shape."""
    used = [number for number, group in enumerate(plan) if any(group)]
    if len(used) != 1:
        raise UnsupportedError(f"{source.store.path(file)} has {len(used)} parameter groups, and does not name them.")
    by_size = sorted(stage, key=lambda name: -stage[name].numel)
    ids = {"_".join(map(str, (place, *stage[name].shape))): name for place, name in enumerate(by_size)}
    if sorted(ids) != sorted(itertools.chain(*plan[used[0]])):
        raise source.mixed(f"the plan in {file} is not for the parameters of {model}.")
    return used[0], [[ids[label] for label in labels] for labels in plan[used[0]]]


def _add_progress(source: Imported, names: Collection[str], small: dict[str, Any], whole: Named) -> None:
    # The mark is written last. A snapshot's folder is used again and again, and keeps its earlier marks.
    marks = [int(name.removesuffix(".step")) for name in names if re.fullmatch(r"\d+\.step", name)]
    context = small.get("context.pt", {})
    steps = {"context.pt": context.get("step_count"), f"{max(marks, default=0)}.step": max(marks, default=None)}
    if steps := {file: step for file, step in steps.items() if step is not None}:
        source.require_same("the step", steps)
    if context and not marks:
        source.note(f"{context['step_count']}.step is missing, so InternLM may not have finished this save.")
    step = next(iter(steps.values()), plain(next(iter(whole.state.values())).get("step")))
    source.catalog.step = None if step is None else int(step)
    if "schedulder.pt" in small:
        source.sections[sections.SCHEDULER] = {
            "kind": "FineTuneCosineAnnealingWarmupLR",
            "state": small["schedulder.pt"],
        }
    source.sections[sections.CLIENT_STATE] = {
        name.removesuffix(".pt"): value for name, value in small.items() if name != "schedulder.pt"
    }


def config(source: Imported, saved: Catalog, known: dict[str, Any]) -> dict[str, Any]:
    tables.require(source.path, known, "heads", "rope_theta", "norm_epsilon")
    weights = saved.weights()
    rows, hidden = weights["model.head.weight"].shape
    return {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": rows,
        "hidden_size": hidden,
        "intermediate_size": weights["model.blocks.0.mlp.w1.weight"].shape[0],
        "num_hidden_layers": sum(name.endswith("Wqkv.weight") for name in weights),
        "num_attention_heads": known["heads"],
        "num_key_value_heads": known["heads"],
        "rms_norm_eps": known["norm_epsilon"],
        "rope_theta": known["rope_theta"],
        "attention_bias": True,
        "tie_word_embeddings": False,
    }
