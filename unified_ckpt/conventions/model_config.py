"""A checkpoint's model on the meta device, built from the config files beside it. No remote code is run."""

from __future__ import annotations

import json
import re
from typing import Any

import torch

from unified_ckpt.errors import CorruptCheckpointError, OptionError, UnsupportedError
from unified_ckpt.fragment import Catalog, Key, TensorInfo
from unified_ckpt.source import Source
from unified_ckpt.storage import Store, open_store

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
TRAINER_STATE = "trainer_state.json"
# A folder that has one of these is where a model's config and tokenizer files belong.
HOME_FILES = frozenset([CONFIG, ADAPTER_CONFIG, TRAINER_STATE])
# Models whose names and layouts on the Hub are those in memory.
UNCONVERTED = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "phi3", "olmo2", "granite")
# All of those make their parameters in this order. They have no buffers to save.
_ORDER = """model embed_tokens layers self_attn q_proj k_proj v_proj o_proj qkv_proj q_norm k_norm mlp
gate_up_proj gate_proj up_proj down_proj input_layernorm post_attention_layernorm pre_feedforward_layernorm
post_feedforward_layernorm norm lm_head weight bias"""
_PLACES = {word: place for place, word in enumerate(_ORDER.split())}


def read_json(store: Store, name: str) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        return dict(json.loads(store.read(name, 64 << 20) or b"{}"))
    except (ValueError, TypeError) as error:
        raise CorruptCheckpointError(f"{store.path(name)} is not a JSON object: {error}.") from None


def homes(source: Source) -> list[Store]:
    """Where config files are looked for: the folder that the user named, and the checkpoint's or else the one above."""
    store = open_store(source.path)
    own = store if HOME_FILES & store.entries().keys() else store.parent()[0]
    given = str(source.facts.get("config") or "")
    if not given:
        return [own]
    named = open_store(re.sub(r"(^|/)(adapter_)?config\.json$", r"\1.", given))
    if not {CONFIG, ADAPTER_CONFIG} & named.entries().keys():
        raise OptionError(f"Bad value {given!r} for --config: expected a folder with {CONFIG} or {ADAPTER_CONFIG}.")
    return [named, own]


def find(source: Source, name: str) -> dict[str, Any]:
    if name in source.side_files:
        return dict(json.loads(source.side_files[name]))
    return next((found for store in homes(source) if (found := read_json(store, name))), {})


def is_saved_as_it_is(source: Source) -> bool:
    """Whether this is plainly a whole model of a common family, which spares the seconds that importing one takes."""
    doubtful = source.catalog.omitted or source.facts.get("config") or source.format == "transformers"
    return not doubtful and source.catalog.aliases == _plain_ties(source)


def outline(source: Source) -> Catalog | None:
    """What `describe` would say of such a model, from the names of its weights alone. None for any other."""
    ties, weights = _plain_ties(source), source.catalog.weights()
    if ties is None or source.catalog.aliases not in ({}, ties) or find(source, ADAPTER_CONFIG):
        return None
    if not all(word.isdecimal() or word in _PLACES for name in weights for word in name.split(".")):
        return None
    names = sorted(weights.keys() - ties, key=lambda n: [_PLACES[w] if w in _PLACES else int(w) for w in n.split(".")])
    return Catalog({Key(name): weights[name]._replace(role="parameter") for name in names}, ties)


def _plain_ties(source: Source) -> dict[str, str] | None:
    """None unless the weights are those of a whole model of a common family."""
    config = find(source, CONFIG)
    shapes = {name: info.shape for name, info in source.catalog.weights().items()}
    layers = {name.split(".")[2] for name in shapes if name.startswith("model.layers.")}
    ties = {"lm_head.weight": "model.embed_tokens.weight"} if config.get("tie_word_embeddings") else {}
    plain = (
        config.get("model_type") in UNCONVERTED
        and all(name.endswith("ForCausalLM") for name in config.get("architectures") or [])
        and shapes.get("model.embed_tokens.weight") == (config.get("vocab_size"), config.get("hidden_size"))
        and {"model.norm.weight", "lm_head.weight"} <= {*shapes, *ties}
        and layers == set(map(str, range(config.get("num_hidden_layers", 0))))
    )
    return ties if plain else None


def saved_name(name: str, adapter: str = "default") -> str:
    """The name under which PEFT saves a parameter."""
    name = name.replace(f".lora_magnitude_vector.{adapter}.weight", ".lora_magnitude_vector")
    return re.sub(rf"(\.modules_to_save)?\.{re.escape(adapter)}(?=\.|$)", "", name)


def build(source: Source) -> Any:
    """None if there is no config. Raises if there is one that the installed libraries cannot build."""
    config, adapter = find(source, CONFIG), find(source, ADAPTER_CONFIG)
    if not (config.get("model_type") or adapter):
        return None
    import transformers

    try:
        if config:
            settings = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(config)
        else:
            base = adapter["base_model_name_or_path"]
            settings = transformers.AutoConfig.from_pretrained(base, local_files_only=True, trust_remote_code=False)
        with torch.device("meta"):
            model = _class_of(settings, adapter)(settings)
            return _with_adapter(model, adapter, source) if adapter else model
    except Exception as error:  # a model's constructor may fail in any way
        raise UnsupportedError(
            f"The model of {source.path} cannot be built from its config: {error!r:.300}."
        ) from error


def try_build(source: Source) -> Any:
    try:
        return build(source)
    except UnsupportedError:
        return None


def describe(model: torch.nn.Module) -> Catalog:
    catalog = Catalog()
    first: dict[int, str] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if first.setdefault(id(tensor), name) != name:
            catalog.aliases[name] = first[id(tensor)]
        elif isinstance(tensor, torch.nn.Parameter):
            role: Any = "parameter" if tensor.requires_grad else "frozen"
            catalog.tensors[Key(name)] = TensorInfo(tuple(tensor.shape), tensor.dtype, role)
        elif isinstance(tensor, torch.Tensor):
            catalog.tensors[Key(name)] = TensorInfo(tuple(tensor.shape), tensor.dtype, "buffer")
    return catalog


def _class_of(settings: Any, adapter: dict[str, Any]) -> Any:
    import transformers

    task = {"SEQ_CLS": "SequenceClassification", "TOKEN_CLS": "TokenClassification"}.get(adapter.get("task_type", ""))
    if task or not settings.architectures:
        auto = getattr(transformers, f"AutoModelFor{task or 'CausalLM'}")
        return lambda settings: auto.from_config(settings, trust_remote_code=False)
    cls = getattr(transformers, settings.architectures[0].removeprefix("FSDP"))
    if not issubclass(cls, transformers.PreTrainedModel):
        raise TypeError(f"{cls} is not a model")
    return cls


def _with_adapter(model: Any, adapter: dict[str, Any], source: Source) -> Any:
    import peft

    # Some initialisations read the base's weights, and `megatron_core` names a module to import.
    settings = adapter | {"inference_mode": False} | dict.fromkeys(adapter.keys() & {"megatron_config"})
    settings |= {"init_lora_weights": False} if "init_lora_weights" in adapter else {}
    if any(name.startswith("base_model.") for name in source.catalog.weights()):
        return peft.get_peft_model(model, peft.PeftConfig.from_peft_type(**settings))
    model.add_adapter(peft.PeftConfig.from_peft_type(**settings))
    return model
