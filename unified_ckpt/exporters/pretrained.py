"""A checkpoint as a folder that `from_pretrained` opens, made without the job's live model."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch

from unified_ckpt.conventions import model_config
from unified_ckpt.conventions.model_config import ADAPTER_CONFIG, ADAPTER_FILE, CONFIG, DEFAULT_ADAPTER, TRAINER_STATE
from unified_ckpt.errors import MismatchError, UnsupportedError, log, some
from unified_ckpt.exporters.model_folder import adapter_file, model_outputs, placeholders, stored
from unified_ckpt.exporters.outputs import Output, TensorGroup, safetensors_output
from unified_ckpt.fragment import Catalog
from unified_ckpt.source import Source

_SIDE_FILE = re.compile(
    r"(\w+_)?config\.json|(tokenizer|special_tokens_map|added_tokens|vocab|merges|chat_template)\.\w+|.*\.(model|tiktoken)"
    r"|(configuration|modeling|tokenization|processing)_\w+\.py|trainer_state\.json"
)
_MOST_SIDE_FILE_BYTES = 64 << 20


def folder_outputs(source: Source, dtype: torch.dtype | None, shard_bytes: int, with_frozen: bool) -> list[Output]:
    """The config and tokenizer files, and then the weights."""
    tensors = {key: info for key, info in source.catalog.tensors.items() if with_frozen or info.role != "frozen"}
    weights = weight_outputs(source, Catalog(tensors, source.catalog.aliases), dtype, shard_bytes, with_frozen)
    files = side_files(source, with_trainer_state=False)
    if weights[0].name.endswith(ADAPTER_FILE):
        files.pop(CONFIG, None)
    else:
        files.pop(ADAPTER_CONFIG, None)
        if CONFIG in files:
            files[CONFIG] = _with_dtype(files[CONFIG], weights)
    return [*(Output.of_bytes(name, data) for name, data in files.items()), *weights]


def side_files(source: Source, with_trainer_state: bool) -> dict[str, bytes]:
    """The config and tokenizer files that belong to the checkpoint, by name."""
    files = dict(source.side_files)
    for home in model_config.homes(source):
        entries = home.entries()
        if not entries.keys() & model_config.HOME_FILES:
            continue
        for name, size in entries.items():
            wanted = _SIDE_FILE.fullmatch(name) and (with_trainer_state or name != TRAINER_STATE)
            if wanted and name not in files and size is not None and size < _MOST_SIDE_FILE_BYTES:
                files[name] = home.read(name, _MOST_SIDE_FILE_BYTES) or b""
    for adapter, config in model_config.adapters(source).items():
        if adapter != DEFAULT_ADAPTER:
            files[f"{adapter}/{ADAPTER_CONFIG}"] = json.dumps(config, indent=2).encode()
    return files


def weight_outputs(
    source: Source, catalog: Catalog, dtype: torch.dtype | None, shard_bytes: int, whole: bool
) -> list[Output]:
    """`catalog` has the tensors to write, and `whole` says that those should be all that the model has."""
    adapters = model_config.adapters(source)
    if not adapters and whole and model_config.is_saved_as_it_is(source):
        return model_outputs(None, replace(catalog, aliases={}), dtype=dtype, shard_bytes=shard_bytes)
    try:
        model = model_config.build(source)
    except UnsupportedError as error:
        if adapters:
            return _adapters_without_base(source, catalog, list(adapters), dtype)
        log.warning("%s The weights keep the names that they have in memory.", error)
        return model_outputs(None, catalog, dtype=dtype, shard_bytes=shard_bytes)
    if model is None:
        log.warning(
            "No config.json lies beside %s. For a folder that from_pretrained opens, pass --config.", source.path
        )
        return model_outputs(None, catalog, dtype=dtype, shard_bytes=shard_bytes)
    _check_fit(source, catalog, model_config.describe(model), whole and not adapters)
    embeddings = bool(adapters) and model_config.embeddings_belong_to_adapter(source, model)
    return model_outputs(model, catalog, dtype=dtype, shard_bytes=shard_bytes, with_embeddings=embeddings)


def _adapters_without_base(
    source: Source, catalog: Catalog, adapters: Sequence[str], dtype: torch.dtype | None
) -> list[Output]:
    """For when the base model's config is not on this machine. PEFT's renaming needs only the adapter's name."""
    state, weights = placeholders(catalog, dtype), catalog.weights()
    owners = {name: [adapter for adapter in adapters if model_config.is_of_adapter(name, adapter)] for name in state}

    def is_kept_with_adapters(name: str) -> bool:
        """Where the base was left out of the checkpoint, what is left of it is what the adapter files need."""
        role = weights[catalog.aliases.get(name, name)].role
        trained = role == "parameter" and source.optimizer is not None
        return not owners[name] and (trained or (role != "buffer" and bool(source.catalog.omitted)))

    if not source.catalog.omitted:
        log.warning(
            "Without the base model's config, it is not known whether the embeddings of %s were resized, and they "
            "are left out. If they were, pass --config.",
            source.label,
        )
    outputs = []
    for adapter in adapters:
        groups = [
            TensorGroup({model_config.saved_name(name, adapter): stored(catalog, name, like)})
            for name, like in state.items()
            if adapter in owners[name] or is_kept_with_adapters(name)
        ]
        outputs.append(safetensors_output(adapter_file(adapter), groups, {}))
    return outputs


def _check_fit(source: Source, catalog: Catalog, model: Catalog, whole: bool) -> None:
    """`from_pretrained` would start a missing weight at random, and only warn."""
    shapes = {name: tuple(tensor.shape) for name, tensor in placeholders(catalog).items()}
    shapes |= {name: shapes[alias] for alias, name in model.aliases.items() if alias in shapes}
    needed = {
        name: info.shape
        for name, info in model.weights().items()
        if whole or (info.role == "parameter" and name in shapes)
    }
    misfits = [name for name, shape in needed.items() if shapes.get(name) != shape]
    if not misfits:
        return
    first, *others = misfits
    fault = f"has the shape {shapes[first]}, not {needed[first]}" if first in shapes else "is absent"
    more = f", and {some(others)} do not fit either" if others else ""
    raise MismatchError(
        f"{source.label} does not hold the model that its config describes: {first} {fault}{more}. "
        "Name the right config with --config."
    )


def _with_dtype(config_file: bytes, weights: Sequence[Output]) -> bytes:
    """`from_pretrained` casts the weights to the dtype in the config."""
    dtypes = Counter(
        dtype for output in weights for _, dtype in output.wanted if dtype.is_floating_point and dtype.itemsize > 1
    )
    config = json.loads(config_file)
    if dtypes:
        config["dtype"] = str(dtypes.most_common(1)[0][0]).removeprefix("torch.")
        if "torch_dtype" in config:
            config["torch_dtype"] = config["dtype"]
    return json.dumps(config, indent=2).encode() + b"\n"
