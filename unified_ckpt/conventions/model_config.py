"""A checkpoint's model on the meta device, built from the config files beside it. No remote code is run."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from typing import Any

import torch

from unified_ckpt.errors import CorruptCheckpointError, OptionError, UnsupportedError
from unified_ckpt.fragment import Catalog, Key, TensorInfo
from unified_ckpt.source import Source
from unified_ckpt.storage import Store, open_store

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
WEIGHTS_FILE = "model.safetensors"
ADAPTER_FILE = "adapter_model.safetensors"
TRAINER_STATE = "trainer_state.json"
# PEFT saves this adapter in the folder itself, and each other in a subfolder of its name.
DEFAULT_ADAPTER = "default"
PEFT_PREFIX = "base_model.model."  # what a PeftModel puts before its base's names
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
    own = open_store(source.path)
    if not HOME_FILES & own.entries().keys():
        with suppress(PermissionError):  # the user's rights may end at the checkpoint
            above = own.parent()[0]
            own = above if HOME_FILES & above.entries().keys() else own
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


def adapters(source: Source) -> dict[str, dict[str, Any]]:
    """The config of each PEFT adapter among the weights, by the adapter's name. The default one comes first."""
    words = {word for name in source.catalog.weights() for word in name.split(".")}
    # The files beside a checkpoint are its main model's, and a part may be a whole model.
    default = find(source, ADAPTER_CONFIG) if source.part is None or DEFAULT_ADAPTER in words else {}
    found = {DEFAULT_ADAPTER: default} if default else {}
    unnamed = source.format == "transformers"  # PEFT's own files leave the adapter's name out of the weights'
    for home in homes(source):
        for name, size in sorted(home.entries().items()):
            if size is None and (name in words or unnamed) and is_adapter_folder(home.child(name)):
                found.setdefault(name, read_json(home.child(name), ADAPTER_CONFIG))
    return found


def is_adapter_folder(subfolder: Store) -> bool:
    """The folder of a finished run has the final adapter beside its checkpoints, which are no further adapters."""
    try:
        return subfolder.size(ADAPTER_CONFIG) is not None and subfolder.size(TRAINER_STATE) is None
    except PermissionError:  # such as lost+found
        return False


def is_saved_as_it_is(source: Source) -> bool:
    """Whether this is plainly a whole model of a common family, which spares the seconds that importing one takes."""
    doubtful = source.catalog.omitted or source.facts.get("config") or source.format == "transformers"
    return not doubtful and source.catalog.aliases == _plain_ties(source)


def outline(source: Source) -> Catalog | None:
    """What `describe` would say of such a model, from the names of its weights alone. None for any other."""
    ties, weights = _plain_ties(source), source.catalog.weights()
    if ties is None or source.catalog.aliases not in ({}, ties) or adapters(source):
        return None
    if not all(word.isdecimal() or word in _PLACES for name in weights for word in name.split(".")):
        return None
    names = sorted(weights.keys() - ties, key=_place_in_model)
    return Catalog({Key(name): weights[name]._replace(role="parameter") for name in names}, ties)


def _place_in_model(name: str) -> list[int]:
    return [_PLACES[word] if word in _PLACES else int(word) for word in name.split(".")]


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


def saved_name(name: str, adapter: str = DEFAULT_ADAPTER) -> str:
    """The name under which PEFT saves a parameter."""
    name = name.replace(f".lora_magnitude_vector.{adapter}.weight", ".lora_magnitude_vector")
    return re.sub(rf"(\.modules_to_save)?\.{re.escape(adapter)}(?=\.|$)", "", name)


def is_of_adapter(name: str, adapter: str) -> bool:
    return saved_name(name, adapter) != name


def embeddings_belong_to_adapter(source: Source, model: Any) -> bool:
    """Whether the adapter's file must hold the embeddings, as after tokens were added. `model` is from `build`."""
    frozen = [name for name in _embedding_names(source, model) if source.catalog.tensors[Key(name)].role == "frozen"]
    # A checkpoint that leaves out the base keeps of it only what the adapter needs.
    kept = bool(frozen and source.catalog.omitted)
    return kept or getattr(model, "has_resized_embeddings", False)


def build(source: Source) -> Any:
    """None if there is no config. Raises if there is one that the installed libraries cannot build."""
    config, all_adapters = find(source, CONFIG), adapters(source)
    adapter = next(iter(all_adapters.values()), {})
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
            return _with_adapters(model, all_adapters, source) if adapter else model
    except Exception as error:  # a model's constructor may fail in any way
        raise UnsupportedError(
            f"The model of {source.label} cannot be built from its config: {error!r:.300}."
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


def _with_adapters(model: Any, configs: dict[str, dict[str, Any]], source: Source) -> Any:
    import peft

    # The config is the base model's, and does not tell of tokens that the run added.
    rows = [source.catalog.tensors[Key(name)].shape[0] for name in _embedding_names(source, model)]
    if rows and rows[0] != model.get_input_embeddings().weight.shape[0]:
        model.resize_token_embeddings(rows[0], mean_resizing=False)
        model.has_resized_embeddings = True
    wrapped = any(name.startswith("base_model.") for name in source.catalog.weights())
    for name, saved in configs.items():
        config = peft.PeftConfig.from_peft_type(**_harmless(saved))
        if not wrapped:
            model.add_adapter(config, name)
        elif isinstance(model, peft.PeftModel):
            model.add_adapter(name, config)
        else:
            model = peft.get_peft_model(model, config, name)
    return model


def _harmless(adapter: dict[str, Any]) -> dict[str, Any]:
    """Some initialisations read the base's weights, and `megatron_config` leads to a module to import."""
    overrides = {"inference_mode": False, "megatron_config": None, "init_lora_weights": False}
    return adapter | {key: value for key, value in overrides.items() if key in adapter}


def _embedding_names(source: Source, model: Any) -> list[str]:
    """The stored weights that are the input embeddings, or a copy of them inside one of PEFT's wrappers."""
    try:
        embeddings = model.get_input_embeddings()
    except NotImplementedError:
        return []
    path = next((name for name, module in model.named_modules() if module is embeddings), "")
    wrapper = r"(\.base_layer|\.original_module|\.modules_to_save\.[^.]+)?"
    pattern = rf"({re.escape(PEFT_PREFIX)})?{re.escape(path)}{wrapper}\.weight"
    return [name for name in source.catalog.weights() if re.fullmatch(pattern, name)]
