"""The pipeline checkpoints of BigScience's Megatron-DeepSpeed, which trained BLOOM."""

from __future__ import annotations

import argparse
import re
from collections.abc import Collection
from typing import Any

import torch

from unified_ckpt.conventions import model_config, sections
from unified_ckpt.errors import CorruptCheckpointError, OptionError, UnsupportedError, some
from unified_ckpt.exporters import universal
from unified_ckpt.fragment import MOMENT, Catalog, Key
from unified_ckpt.importers.deepspeed import tag_folder, zero
from unified_ckpt.importers.toolkit import lazy, tables
from unified_ckpt.importers.toolkit.base import Imported
from unified_ckpt.importers.toolkit.lazy import Lazy
from unified_ckpt.importers.toolkit.pickles import Inert, fields, plain
from unified_ckpt.importers.toolkit.state import Named, Weight
from unified_ckpt.importers.toolkit.tables import Rule, Table

LAYER_FILE = re.compile(r"layer_(\d+)-model_(\d+)-model_states\.pt")
EMBEDDING = "tied_modules.embed.word_embeddings.weight"
# The pipeline's other layers have no weights: 0 and 2, and the one between the last block and the final norm.
_EMBEDDING_LAYER, FIRST_BLOCK = 1, 3
_BLOCK = {
    "input_layernorm.{p}": None,
    "self_attention.query_key_value.{p}": 0,
    "self_attention.dense.weight": 1,
    "self_attention.dense.bias": None,
    "post_attention_layernorm.{p}": None,
    "mlp.dense_h_to_4h.{p}": 0,
    "mlp.dense_4h_to_h.weight": 1,
    "mlp.dense_4h_to_h.bias": None,
}
_TABLE = {
    EMBEDDING: Rule("transformer.word_embeddings.weight", 0),
    "tied_modules.embed.word_embeddings.norm.{p}": Rule("transformer.word_embeddings_layernorm.{p}"),
    "tied_modules.embed.position_embeddings.weight": Rule(),
    **{"{n}." + name: Rule("transformer.h.{n}." + name, dim) for name, dim in _BLOCK.items()},
    "{n}.self_attention.rotary_emb.inv_freq": Rule(),
    "{n}.{p}": Rule("transformer.ln_f.{p}"),
}
TIES = {"lm_head.weight": "transformer.word_embeddings.weight"}
NEEDS = ("vocab_size",)
_ALIBI = 3
# Megatron's arguments, as BloomConfig calls them.
_SETTINGS = {
    "apply_residual_connection_post_layernorm": "apply_residual_connection_post_layernorm",
    "attention_dropout": "attention_dropout",
    "hidden_dropout": "hidden_dropout",
    "init_method_std": "initializer_range",
}
_SCHEDULE_KEYS = ("max_lr", "min_lr", "warmup_steps", "decay_steps", "decay_style")

# By file name.
Files = dict[str, Any]


def recognises(names: Collection[str]) -> bool:
    return any(LAYER_FILE.fullmatch(name) for name in names)


def table(known: dict[str, Any]) -> Table:
    return _TABLE


def read(source: Imported, names: Collection[str]) -> None:
    models = _read_models(source, names)
    if models is None:
        source.format, source.files = "deepspeed", []
        return tag_folder.read(source, names)
    model: dict[str, Any] = next(iter(models.values()), {})
    args = fields(model.get("args"))
    ranks, files = _read_layers(source, names, args)
    tp = len(ranks)
    groups = _read_optimizers(source, names, list(models.values()), ranks, files)
    whole = tables.merge(source, _TABLE, ranks)
    whole.groups = groups
    known = _facts(source, model, args, whole.weights[EMBEDDING].tensor.shape[0])
    sizes = {"TP": tp, "PP": len(models) // tp, "DP": model["dp_world_size"]} if models else {"TP": tp}
    source.catalog.world_size = max(len(models), tp) * sizes.get("DP", 1)
    if models:
        _add_progress(source, model, args)
    tables.finish(source, whole, "Megatron-DeepSpeed", sizes, known)
    source.padded = {key: tensor for key, tensor in source.tensors.items() if key.name == EMBEDDING}
    for key, tensor in source.padded.items():
        source.add_like(key, tensor.narrow(0, 0, known.get("vocab_size", tensor.shape[0])), source.catalog.tensors[key])


def _read_models(source: Imported, names: Collection[str]) -> Files | None:
    """One file for each stage and tensor-parallel rank. Empty if there are none, and None for another pipeline's."""
    found = sorted(name for name in names if tag_folder.MODEL_FILE.fullmatch(name))
    if not found:
        if any(map(tag_folder.OPTIMIZER_FILE.fullmatch, names)):
            raise CorruptCheckpointError(
                f"{source.store.path('mp_rank_00_model_states.pt')} is missing, like all of its kind. Only they say "
                "which parameters the optimizer files hold."
            )
        return {}
    args = fields(source.load(found[0]).get("args"))
    if "tensor_model_parallel_size" not in args:
        return None
    tp, pp = args["tensor_model_parallel_size"], args["pipeline_model_parallel_size"]
    files = [f"mp_rank_{rank:02d}_model_states.pt" for rank in range(tp * pp)]
    tables.refuse_others(source, found, files, f"TP{tp} x PP{pp}")
    source.files.clear()
    models = dict(zip(files, source.load_all(files)))
    for key in ("global_steps", "dp_world_size", "mp_world_size"):
        source.require_same(key, {file: model[key] for file, model in models.items()})
    for key in ("tensor_model_parallel_size", "num_layers", "hidden_size"):
        source.require_same(key, {file: fields(model["args"])[key] for file, model in models.items()})
    return models


def _not_megatron(source: Imported) -> UnsupportedError:
    return UnsupportedError(
        f"{source.path} was saved with pipeline parallelism, and not by Megatron-DeepSpeed's GPT model: not supported."
    )


def _layer_file(index: int, rank: int) -> str:
    return f"layer_{index:02d}-model_{rank:02d}-model_states.pt"


def _read_layers(source: Imported, names: Collection[str], args: dict[str, Any]) -> tuple[list[Named], list[Files]]:
    """For each tensor-parallel rank: its weights, and the file that each came from."""
    found = {name: (int(match[1]), int(match[2])) for name in names if (match := LAYER_FILE.fullmatch(name))}
    saved = dict(zip(sorted(found), source.load_all(sorted(found))))
    blocks = {name: layer for name, layer in saved.items() if "self_attention.dense.weight" in layer}
    if not blocks and not args:
        raise _not_megatron(source)
    if any(found[name][0] < FIRST_BLOCK for name in blocks):
        raise UnsupportedError(f"{source.path} numbers its layers as Microsoft's fork does, not as BigScience's.")
    if args:
        tp, count = args["tensor_model_parallel_size"], args["num_layers"]
    else:
        # The attention's output projection is square, and cut by columns.
        rows, columns = next(iter(blocks.values()))["self_attention.dense.weight"].shape
        tp = rows // columns
        # The last file is the final norm's, unless that is missing.
        last = max(saved, key=lambda name: found[name])
        count = found[last][0] - FIRST_BLOCK + (1 if last in blocks else -1)
    indices = [_EMBEDDING_LAYER, *range(FIRST_BLOCK, FIRST_BLOCK + count), FIRST_BLOCK + count + 1]
    expected = [_layer_file(index, rank) for index in indices for rank in range(tp)]
    tables.require_just(source, list(saved), expected, f"a model of {count} layers at TP{tp}")
    inner = [name for name in expected if FIRST_BLOCK <= found[name][0] < FIRST_BLOCK + count]
    source.require_same("a block's form", {n: sorted((v.shape, k) for k, v in saved[n].items()) for n in inner})
    block = saved[inner[0]]
    if block["mlp.dense_h_to_4h.weight"].shape[0] != block["mlp.dense_4h_to_h.weight"].shape[1]:
        raise UnsupportedError(f"{source.path} was trained with --glu-activation: not supported.")
    ranks, files = [Named() for _ in range(tp)], [Files() for _ in range(tp)]
    for file in expected:
        index, rank = found[file]
        for key, tensor in saved[file].items():
            name = f"{'tied_modules.embed' if index == _EMBEDDING_LAYER else index}.{key}"
            ranks[rank].weights[name] = Weight(tensor, "buffer" if key.endswith("inv_freq") else "parameter")
            files[rank][name] = file
    return ranks, files


def _read_optimizers(
    source: Imported, names: Collection[str], models: list[Any], ranks: list[Named], layers: list[Files]
) -> list[dict[str, Any]] | None:
    """Put masters and state into `ranks`, and return the groups."""
    found = sorted(name for name in names if tag_folder.OPTIMIZER_FILE.fullmatch(name))
    if not found:
        if models and models[0].get("optimizer"):
            source.lacks_optimizer = "It is in the model files, as fp16 without ZeRO saves it, and has no names there."
        return None
    grid = _read_wrappers(source, found, len(models), models[0]["dp_world_size"])
    stages, steps, pairs = [], {}, []
    for number, (model, row) in enumerate(zip(models, grid)):
        rank, homes = ranks[number % len(ranks)], layers[number % len(ranks)]
        stage, own = _read_stage(source, rank, model, row)
        for group in stage.groups or []:
            for name in group["params"]:
                # Apex counts steps in the group.
                steps[next(iter(row))] = stage.state[name].setdefault("step", group.get("step"))
        pairs += [(homes[name], name, stage.weights[name].tensor, rank.weights[name].tensor) for name in own]
        rank.weights |= {name: stage.weights[name] for name in own}
        rank.state |= {name: stage.state[name] for name in own}
        stages.append(stage.groups or [])
    if idle := [n for rank in ranks for n, w in rank.weights.items() if w.role != "buffer" and n not in rank.state]:
        raise source.mixed(f"no stage trained {some(idle)}.")
    source.require_same("the optimizer's step", steps)
    tables.check_masters(source, pairs)
    return tables.joined_groups(stages)


def _read_wrappers(source: Imported, found: list[str], mp: int, dp: int) -> list[Files]:
    """For each model-parallel rank, what its data-parallel ranks' optimizer wrappers saved."""
    prefix = "bf16_" if found[0].startswith("bf16_") else ""
    grid = [tag_folder.optimizer_files(prefix, dp, rank) for rank in range(mp)]
    files = [file for row in grid for file in row]
    tables.refuse_others(source, found, files, f"a job of {mp} model-parallel ranks at DP{dp}")
    wrappers = zero.read_wrappers(source, files)
    counts = {file: max(zero.counts(wrapper)) for file, wrapper in wrappers.items()}
    source.require_same("the data-parallel size", {"the model files": dp} | counts)
    source.sections |= zero.loss_scale(wrappers[files[0]])
    return [{file: wrappers[file] for file in row} for row in grid]


def _read_stage(source: Imported, rank: Named, model: dict[str, Any], wrappers: Files) -> tuple[Named, list[str]]:
    """A stage's masters and state, and the names among them that no earlier stage had."""
    listed = {name: tuple(shape) for shapes in model["param_shapes"] for name, shape in shapes.items()}
    for name, shape in listed.items():
        if name not in rank.weights or rank.weights[name].tensor.shape != shape:
            file = next(iter(wrappers))
            raise source.mixed(f"{file} is for a {name} of shape {shape}, and the layer files have none.")
    # The last stage has the embedding too. Megatron-DeepSpeed's own converter takes the first's.
    own = [name for name in listed if name not in rank.state]
    stage = Named({name: rank.weights[name] for name in own})
    zero.read_stage12(source, stage, model, wrappers)
    if EMBEDDING in listed.keys() - own:
        _compare_tied(source, rank.weights[EMBEDDING].tensor, stage.weights[EMBEDDING].tensor)
    return stage, own


def _compare_tied(source: Imported, first: Lazy, last: Lazy) -> None:
    rows = min(first.shape[0], 64)
    if drift := (first.narrow(0, 0, rows).read() - last.narrow(0, 0, rows).read()).abs().max().item():
        source.note(f"The last stage's embedding differs from the first's, which is taken, by {drift:.3g} or more.")


def _facts(source: Imported, model: dict[str, Any], args: dict[str, Any], rows: int) -> dict[str, Any]:
    position = args.get("position_embedding_type")
    recorded = {
        "vocab_size": fields(model.get("checkpoint_info")).get("original_vocab_size"),
        "heads": args.get("num_attention_heads"),
        "norm_epsilon": args.get("layernorm_epsilon"),
        "alibi": position and getattr(position, "args", None) == (_ALIBI,),
        "settings": {ours: args[theirs] for theirs, ours in _SETTINGS.items() if theirs in args},
        "saved_rows": rows,
    }
    known = tables.with_given(source.facts, source.path, recorded)
    # The Hub has a config.json for each published set of layer files.
    config = model_config.find(source, model_config.CONFIG) if {"vocab_size", "heads"} - known.keys() else {}
    if config.get("model_type") == "bloom":
        keys = {"vocab_size": "vocab_size", "n_head": "heads", "num_attention_heads": "heads"}
        keys["layer_norm_epsilon"] = "norm_epsilon"
        known = {fact: config[key] for key, fact in keys.items() if key in config} | known
    if known.get("vocab_size", 0) > rows:
        raise OptionError(f"vocab_size is {known['vocab_size']}, but the embedding of {source.path} has {rows} rows.")
    if "vocab_size" not in known:
        source.note(f"The true vocabulary is not recorded, so all {rows} rows of the embedding are shown.")
    return known


def _add_progress(source: Imported, model: dict[str, Any], args: dict[str, Any]) -> None:
    source.catalog.step = model["global_steps"]
    source.sections[sections.ENGINE] = tag_folder.counters(model)
    if model.get("lr_scheduler"):
        source.sections[sections.SCHEDULER] = {"kind": "AnnealingLR", "state": model["lr_scheduler"]}
    # An enum is pickled as its class and its value.
    values = {key: value.args[0] if isinstance(value, Inert) and value.args else value for key, value in args.items()}
    kept = {key: model[key] for key in ("iteration", "tokens", "checkpoint_version", "checkpoint_info") if key in model}
    source.sections[sections.CLIENT_STATE] = kept | {"args": argparse.Namespace(**values)}


def config(source: Imported, saved: Catalog, known: dict[str, Any]) -> dict[str, Any]:
    tables.require(source.path, known, "vocab_size", "heads")
    weights = saved.weights()
    rows, hidden = weights[EMBEDDING].shape
    if hidden % known["heads"]:
        raise OptionError(f"heads is {known['heads']}, which does not divide the hidden size, {hidden}.")
    if known.get("alibi") is False:
        raise UnsupportedError(f"BloomForCausalLM cannot express {source.path}, which has no ALiBi.")
    if "norm_epsilon" not in known:
        source.note("The norms' epsilon is not recorded. Megatron's 1e-05 holds unless you pass --fact norm_epsilon=.")
    return {
        "model_type": "bloom",
        "architectures": ["BloomForCausalLM"],
        "vocab_size": rows,
        "hidden_size": hidden,
        "n_layer": sum(name.endswith("query_key_value.weight") for name in weights),
        "n_head": known["heads"],
        "layer_norm_epsilon": known.get("norm_epsilon", 1e-5),
        "tie_word_embeddings": True,
        **known["settings"],
    }


def for_universal(source: Imported, known: dict[str, Any]) -> None:
    """What Megatron-DeepSpeed's loader needs beyond DeepSpeed's, at any TP and PP."""
    weights, optimizer = source.catalog.weights(), source.sections[sections.OPTIMIZER]
    trained = [name for name, info in weights.items() if info.role == "parameter"]
    if not optimizer["scalars"]:
        # The loader opens the moments of every parameter, and skips those beyond the last group that is listed.
        for key in (Key(name, MOMENT + slot) for name in trained for slot in ("exp_avg", "exp_avg_sq")):
            source.add(key, _zeros(weights[key.name].shape, torch.float32))
        optimizer["groups"] = [{"params": trained[number::3]} for number in range(3)]
    step = int(plain(optimizer["scalars"].get(EMBEDDING, {}).get("step", 0)))
    # The step goes where torch looks for it, and where Apex does.
    optimizer["scalars"] = {name: {"step": torch.tensor(float(step), device="cpu")} for name in trained}
    for group in optimizer["groups"]:
        group["step"] = step
        # Settings go to groups by position, and a stage may lack a group. The job's own weight decay is right.
        group.pop("weight_decay", None)
    _pad_embedding(source, known)
    dims = {name: tables.lookup(_TABLE, name)[0].dim for name in trained}
    marks = {name: {"cat_dim": dim} for name, dim in dims.items() if dim is not None}
    # Not `vocab_divisibility_padding_tensor`, with which DeepSpeed 0.7 writes the padding over the true rows.
    marks[EMBEDDING] |= {"vocab_tensor": True}
    model_file: dict[str, Any] = {"iteration": source.catalog.step or 0, "checkpoint_version": 3.0}
    if sections.SCHEDULER not in source.sections:
        model_file["lr_scheduler"] = dict.fromkeys(_SCHEDULE_KEYS) | {"num_steps": 0}
        source.note("No schedule was saved. Start Megatron-DeepSpeed with --override-lr-scheduler.")
    source.sections[universal.ADDITIONS] = {"tensors": marks, "model_file": model_file}


def _pad_embedding(source: Imported, known: dict[str, Any]) -> None:
    rows = known.get("padded_vocab_size", known["saved_rows"])
    if rows < known["vocab_size"]:
        raise OptionError(f"padded_vocab_size is {rows}, which is less than the vocabulary of {known['vocab_size']}.")
    for key, tensor in list(source.tensors.items()):
        if key.name == EMBEDDING:
            # The padding rows were trained like the rest. Only the original files still have them.
            stored = source.padded.get(key, tensor)
            stored = stored.narrow(0, 0, min(rows, stored.shape[0]))
            rest = _zeros((rows - stored.shape[0], stored.shape[1]), stored.dtype)
            source.add_like(key, lazy.cat([stored, rest]), source.catalog.tensors[key])


def _zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Lazy:
    return lazy.held(torch.zeros((), dtype=dtype, device="cpu").expand(shape))
