"""Two more fields on TrainingArguments and on every subclass, made before or after."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from transformers.training_args import TrainingArguments

from unified_ckpt.errors import OptionError
from unified_ckpt.integrations.patching import Patches
from unified_ckpt.options import CONFIG, FLAG, Options, from_deepspeed_config, parse_mapping, parse_switch


@dataclasses.dataclass(kw_only=True)
class _Fields:
    unified_checkpoint: bool = dataclasses.field(
        default=False, metadata={"help": "Save checkpoints that resume on any number of GPUs and on any backend."}
    )
    unified_checkpoint_config: dict | str | None = dataclasses.field(
        default=None, metadata={"help": "Options for --unified_checkpoint, as JSON."}
    )


_TYPES = {FLAG: bool, CONFIG: dict | str | None}


def install(patches: Patches) -> None:
    add_fields(patches)
    patches.wrap(TrainingArguments, "__post_init__", _validate)


def add_fields(patches: Patches) -> None:
    for field in dataclasses.fields(_Fields):
        patches.set(TrainingArguments, field.name, field.default)
        patches.set_item(TrainingArguments.__annotations__, field.name, _TYPES[field.name])
    for cls in dict.fromkeys(_with_subclasses(TrainingArguments)):
        if "__dataclass_fields__" in vars(cls):
            for field in dataclasses.fields(_Fields):
                patches.set_item(cls.__dataclass_fields__, field.name, field)
        if "__init__" in vars(cls) and not _takes_the_fields(cls.__init__):
            patches.wrap(cls, "__init__", _construct)
            cls.__init__.__signature__ = _with_fields(inspect.signature(cls.__init__))


def options_of(args: Any) -> Options | None:
    """The options of a run, or None if it saves in the stock format. The arguments win over the DeepSpeed config."""
    plugin = getattr(args, "deepspeed_plugin", None)
    options = from_deepspeed_config(plugin.deepspeed_config if plugin else {})
    if options is None and not parse_switch(getattr(args, FLAG), FLAG):
        return None
    options = (options or Options()).updated(parse_mapping(getattr(args, CONFIG), CONFIG), CONFIG)
    if options.keep_last:
        raise OptionError("'keep_last' is an option of engine saves. Under Trainer, set save_total_limit.")
    return options


def _with_subclasses(cls: Any) -> Iterator[Any]:
    yield cls
    for subclass in cls.__subclasses__():
        yield from _with_subclasses(subclass)


def _takes_the_fields(constructor: Any) -> bool:
    """One that passes its keywords on does, and so does a dataclass made during an earlier `enable()`."""
    parameters = inspect.signature(constructor).parameters.values()
    return any(parameter.name == FLAG or parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


def _with_fields(signature: inspect.Signature) -> inspect.Signature:
    """Some programs drop the keys that the signature does not list."""
    listed = [parameter for name, parameter in signature.parameters.items() if name not in _TYPES]
    added = inspect.signature(_Fields).parameters.values()
    return signature.replace(parameters=sorted([*listed, *added], key=lambda parameter: parameter.kind))


def _construct(original: Callable[..., None], args: Any, /, *positional: Any, **keywords: Any) -> None:
    """For a constructor that was generated before the fields existed. Its `__post_init__` must see them."""
    for name in _TYPES.keys() & keywords.keys():
        setattr(args, name, keywords.pop(name))
    original(args, *positional, **keywords)


def _validate(original: Callable[..., None], args: Any) -> None:
    args.unified_checkpoint = parse_switch(args.unified_checkpoint, FLAG)
    if args.unified_checkpoint_config is not None:
        args.unified_checkpoint_config = parse_mapping(args.unified_checkpoint_config, CONFIG)
        Options().updated(args.unified_checkpoint_config, CONFIG)
    original(args)
