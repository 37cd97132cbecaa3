"""Megatron-DeepSpeed's and InternLM's files, written from whole tensors with torch alone.

A model is a dict from "master", "exp_avg" and "exp_avg_sq" to whole tensors by name.
"""

import argparse
import enum
import sys
import types
from collections import OrderedDict
from contextlib import contextmanager
from unittest import mock

import torch
from torch.nn import functional

SLOTS = ("master", "exp_avg", "exp_avg_sq")
EMBEDDING = "tied_modules.embed.word_embeddings.weight"
ADAM = {"lr": 0.01, "betas": (0.9, 0.95), "eps": 1e-8}


def random_model(shapes, seed=0):
    generator = torch.Generator().manual_seed(seed)
    draw = {name: torch.randn(3, *shape, generator=generator) * 0.2 for name, shape in shapes.items()}
    model = {slot: {name: values[number] for name, values in draw.items()} for number, slot in enumerate(SLOTS)}
    return model | {"exp_avg_sq": {name: values.square() for name, values in model["exp_avg_sq"].items()}}


@contextmanager
def _their_classes():
    """Classes under the programs' own module names, which exist only while the files are written on "GPUs"."""
    position = enum.Enum("PositionEmbeddingType", "rotary absolute alibi", module="megatron.enums")
    config = type("Config", (dict,), {"__module__": "internlm.config"})
    modules = {name: types.ModuleType(name) for name in ("megatron", "megatron.enums", "internlm", "internlm.config")}
    modules["megatron.enums"].PositionEmbeddingType, modules["internlm.config"].Config = position, config
    with mock.patch.dict(sys.modules, modules), mock.patch("torch.serialization.location_tag", lambda _: "cuda:3"):
        yield position, config


def bloom_shapes(layers=3, hidden=12, rows=24):
    shapes = {EMBEDDING: (rows, hidden)}
    for kind in ("weight", "bias"):
        shapes[f"tied_modules.embed.word_embeddings.norm.{kind}"] = (hidden,)
    parts = {
        "input_layernorm": (hidden,),
        "self_attention.query_key_value": (3 * hidden, hidden),
        "self_attention.dense": (hidden, hidden),
        "post_attention_layernorm": (hidden,),
        "mlp.dense_h_to_4h": (4 * hidden, hidden),
        "mlp.dense_4h_to_h": (hidden, 4 * hidden),
    }
    for index in range(3, 3 + layers):
        for part, shape in parts.items():
            shapes |= {f"{index}.{part}.weight": shape, f"{index}.{part}.bias": shape[:1]}
    return shapes | {f"{layers + 4}.{kind}": (hidden,) for kind in ("weight", "bias")}


def bloom_share(name, tensor, rank, tp):
    if name == EMBEDDING or "query_key_value" in name or "h_to_4h" in name:
        return tensor.chunk(tp)[rank]
    return tensor.chunk(tp, 1)[rank] if name.endswith(("dense.weight", "4h_to_h.weight")) else tensor


def write_megatron(
    folder, model, tp=1, pp=1, dp=1, *, vocab=19, heads=6, step=7, keep="all", apex=True, fp16=False, edit=None, **args
):
    """`keep` is "all", "weights" or "layers". `edit(name, shard, stage, rank)` may change a rank's shards."""
    folder.mkdir(parents=True)
    homes = {}
    for name in model["master"]:
        prefix = "tied_modules.embed" if name.startswith("tied") else name.split(".")[0]
        homes.setdefault(1 if name.startswith("tied") else int(prefix), {})[name] = name[len(prefix) + 1 :]
    units = list(homes)
    stages = [units[len(units) * n // pp : len(units) * (n + 1) // pp] for n in range(pp)]
    rows, hidden = model["master"][EMBEDDING].shape
    with _their_classes() as (position, _):
        sizes = {"tensor_model_parallel_size": tp, "pipeline_model_parallel_size": pp, "data_parallel_size": dp}
        form = {"num_layers": len(homes) - 2, "hidden_size": hidden, "num_attention_heads": heads}
        rest = {"layernorm_epsilon": 1e-5, "hidden_dropout": 0.0, "attention_dropout": 0.0}
        rest["position_embedding_type"] = position[args.pop("position", "alibi")]
        inner = args.pop("inner", None)
        common = {
            **{"module": None, "dp_world_size": dp, "mp_world_size": tp * pp, "ds_config": {}},
            **{"iteration": step, "global_steps": step, "global_samples": 4 * step, "skipped_steps": 0},
            "args": argparse.Namespace(**sizes | form | rest | args),
            "optimizer": inner,
            "lr_scheduler": {"max_lr": 0.03, "num_steps": 4 * step},
            **({"checkpoint_info": {"original_vocab_size": vocab, "padded_vocab_size": rows}} if vocab else {}),
        }
        for number in range(tp * pp):
            stage, rank = divmod(number, tp)

            def shard(slot, name, stage=stage, rank=rank):
                value = bloom_share(name, model[slot][name], rank, tp)
                return edit(name, value, stage, rank) if edit else value

            for index in stages[stage]:
                weights = {key: shard("master", name) for name, key in homes[index].items()}
                layer = OrderedDict((key, v.half() if fp16 else v.bfloat16()) for key, v in weights.items())
                torch.save(layer, folder / f"layer_{index:02d}-model_{rank:02d}-model_states.pt")
            names = [EMBEDDING] * (0 < stage == pp - 1) + [name for index in stages[stage] for name in homes[index]]
            decayed = [name for name in names if model["master"][name].ndim == 2]
            halves = decayed[: len(decayed) // 2], decayed[len(decayed) // 2 :]
            groups = [group for group in (*halves, [name for name in names if name not in decayed]) if group]
            shapes = [OrderedDict((name, shard("master", name).shape) for name in group) for group in groups]
            if keep != "layers":
                torch.save(common | {"param_shapes": shapes}, folder / f"mp_rank_{number:02d}_model_states.pt")
            for d, saved in enumerate(_zero_files(groups, shard, dp, step + 1, apex, fp16) if keep == "all" else ()):
                file = f"{'' if fp16 else 'bf16_'}zero_pp_rank_{d}_mp_rank_{number:02d}_optim_states.pt"
                torch.save({"optimizer_state_dict": saved}, folder / file)
    return folder


def _zero_files(groups, shard, dp, step, apex, fp16):
    flats = [{s: torch.cat([shard(s, name).flatten() for name in group]) for s in SLOTS} for group in groups]
    for d in range(dp):
        masters, state, settings = [], {}, []
        for number, (group, flat) in enumerate(zip(groups, flats)):
            mine = {s: functional.pad(v, (0, -len(v) % (2 * dp))).chunk(dp)[d].clone() for s, v in flat.items()}
            master = mine.pop("master")
            # ZeRO-1 cuts the padding off the masters, and BF16_Optimizer leaves it on.
            masters.append(master[: max(len(flat["master"]) - d * len(master), 0)] if fp16 else master)
            state[number] = mine if apex else mine | {"step": torch.tensor(float(step))}
            decay = 0.1 * (shard("master", group[0]).ndim == 2)
            own = {"step": step, "bias_correction": True} if apex else {"amsgrad": False}
            settings.append({**ADAM, "weight_decay": decay, **own, "params": [number]})
        yield {
            "single_partition_of_fp32_groups": masters,
            "base_optimizer_state": {"state": state, "param_groups": settings},
            "partition_count": dp if fp16 else [dp] * len(groups),
        }


def internlm_shapes(layers=4, hidden=16, inner=24, vocab=56, by_vocab=False, mlp="w3", layer_norm=False, reward=False):
    """`mlp` names the down projection."""
    norm = ["weight", "bias"][: 1 + layer_norm]
    block = {"mixer.Wqkv.weight": (3 * hidden, hidden), "mixer.Wqkv.bias": (3 * hidden,)}
    block |= {"mixer.out_proj.weight": (hidden, hidden), "mixer.out_proj.bias": (hidden,)}
    block |= {f"norm{number}.{kind}": (hidden,) for number in (1, 2) for kind in norm}
    for name in ("fc1", "fc2") if mlp == "fc2" else ("w1", "w2", "w3"):
        block[f"mlp.{name}.weight"] = (hidden, inner) if name == mlp else (inner, hidden)
    return {
        f"model.embedding.{'word_embeddings.' * by_vocab}weight": (vocab, hidden),
        **{f"model.blocks.{n}.{name}": shape for n in range(layers) for name, shape in block.items()},
        **{f"model.norm.{kind}": (hidden,) for kind in norm},
        "model.head.weight": (1 if reward else vocab, hidden),
    }


def _internlm_share(name, tensor, rank, tp, down):
    if "Wqkv" in name:
        return tensor.unflatten(0, (3, tp, -1))[:, rank].flatten(0, 1)
    if tensor.ndim == 1 or len(tensor) == 1:
        return tensor
    return tensor.chunk(tp, int(name.endswith(("embedding.weight", "out_proj.weight", f"{down}.weight"))))[rank]


def _stage_names(names, stage, pp, chunks):
    """From each key of a stage's file to the name in the unsplit model."""
    layers, keys = sum(name.endswith("Wqkv.weight") for name in names), {}
    # The last stages get the layers that are left over.
    counts = [layers // chunks // pp + (p >= pp - layers // chunks % pp) for p in range(pp)]
    for chunk in range(chunks):
        first, prefix = chunk * layers // chunks + sum(counts[:stage]), f"{chunk}." if chunks > 1 else ""
        for name in names:
            _, part, *rest = name.split(".")
            if part == "blocks" and first <= int(rest[0]) < first + counts[stage]:
                keys[f"{prefix}model.blocks.{int(rest[0]) - first}.{'.'.join(rest[1:])}"] = name
            elif part != "blocks" and (chunk, stage) == ((0, 0) if part == "embedding" else (chunks - 1, pp - 1)):
                keys[prefix + name] = name
    return keys


def write_internlm(
    folder, model, tp=1, pp=1, zero=1, *, chunks=1, heads=4, down="w3", step=5, in_order=False, base=1e4, protocol=2
):
    """With `zero` 0, there are no optimizer files."""
    folder.mkdir(parents=True)
    hidden = len(model["master"]["model.norm.weight"])
    with _their_classes() as (_, config):

        def save(value, name):
            torch.save(value, folder / name, pickle_protocol=protocol)

        for stage, rank in ((p, t) for p in range(pp) for t in range(tp)):
            keys = _stage_names(model["master"], stage, pp, chunks)
            keys = {key: name for key, name in keys.items() if not (rank and key.endswith("out_proj.bias"))}
            own = {s: {k: _internlm_share(n, model[s][n], rank, tp, down) for k, n in keys.items()} for s in model}
            weights = OrderedDict()
            for key, value in own["master"].items():
                if key.endswith("Wqkv.weight"):
                    rates = base ** -(torch.arange(0, hidden // heads, 2) / (hidden // heads))
                    weights[key.replace("Wqkv.weight", "rotary_emb.inv_freq")] = rates.bfloat16()
                weights[key] = value.bfloat16()
            save(weights, f"model_tp{rank}_pp{stage}.pt")
            for z, saved in enumerate(_flat_files(own, zero, step, in_order) if zero else ()):
                save(saved, f"optimizer_tp{rank}_pp{stage}_zo{z}.pt")
        layers = sum(name.endswith("Wqkv.weight") for name in model["master"])
        save(config(num_layers=layers, num_attention_heads=heads, layer_norm_epsilon=1e-5), "model_config.pt")
        save({"step_count": step}, "context.pt")
        save({"step": step}, f"{step}.step")
    return folder


def _flat_files(own, zero, step, in_order):
    sizes = {key: value.numel() for key, value in own["master"].items()}
    by_size, owned = sorted(sizes, key=sizes.get, reverse=True), [[] for _ in range(zero)]
    for key in by_size:
        least = min(range(zero), key=lambda z: sum(map(sizes.get, owned[z])))
        owned[list(sizes).index(key) * zero // len(sizes) if in_order else least].append(key)
    plan = [["_".join(map(str, [by_size.index(key), *own["master"][key].shape])) for key in keys] for keys in owned]
    for keys in owned:
        flat = {slot: torch.cat([own[slot][key].flatten() for key in keys]) for slot in own if keys}
        masters = {0: flat.pop("master").requires_grad_()} if keys else {}
        group = {**ADAM, "weight_decay": 0.01, "params": [0] if keys else list(range(len(sizes)))}
        state = {0: flat | {"step": torch.tensor(float(step))}} if keys else {}
        yield {
            "grad_scaler": {"_scale": 4096.0, "_growth_step": step, "_hysteresis_step": 0},
            "base_optim_states": {"state": state, "param_groups": [group]},
            "flat_fp32_weights": masters,
            "zero_devide_optim_plan": [plan],
        }
