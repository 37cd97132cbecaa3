"""The options, with the same keys in the DeepSpeed config, in TrainingArguments and as keywords."""

from __future__ import annotations

import difflib
import json
import os
import re
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
)

from unified_ckpt.errors import OptionError
from unified_ckpt.fragment import Precision

FLAG = "unified_checkpoint"
CONFIG = "unified_checkpoint_config"
VARIABLE = "UNIFIED_CHECKPOINT"
DEFAULT_TIMEOUT = 1800.0
LEAST_ASYNC_MEMORY = 64 << 20


def _seconds(value: Any) -> Any:
    if isinstance(value, timedelta):
        return value.total_seconds()
    match = re.fullmatch(r"([\d.]+) *(s|sec|m|min|h)", value.strip()) if isinstance(value, str) else None
    return float(match[1]) * {"s": 1, "m": 60, "h": 3600}[match[2][0]] if match else _number(value)


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _enough(size: ByteSize) -> ByteSize:
    if size < LEAST_ASYNC_MEMORY:
        raise ValueError(f"a background save needs at least {LEAST_ASYNC_MEMORY >> 20}MiB ({LEAST_ASYNC_MEMORY} bytes)")
    return size


def _word(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


Switch = Annotated[bool, BeforeValidator(_word)]
Count = Annotated[int, BeforeValidator(_number), Field(ge=1)]


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", str_strip_whitespace=True)

    gather_optimizer: Switch = False
    async_save: Switch = False
    async_memory: Annotated[ByteSize, BeforeValidator(_number), AfterValidator(_enough)] | None = None
    keep_last: Annotated[Count | None, BeforeValidator(lambda v: None if _word(v) == "all" else v)] = None
    timeout: Annotated[float, BeforeValidator(_seconds), Field(gt=0, allow_inf_nan=False)] = DEFAULT_TIMEOUT
    save_model_weights: Switch = True
    global_batch: Annotated[Literal["keep", "new"], BeforeValidator(_word)] = "keep"
    remote_dir: Annotated[str, Field(min_length=1)] | None = None
    save_master_weights: Switch = True
    optimizer_precision: Annotated[Precision, BeforeValidator(_word)] = "exact"
    strict: Switch = True
    load_optimizer_states: Switch = True
    optimizer_settings: Annotated[Literal["keep", "new"], BeforeValidator(_word)] = "keep"
    rank_state: Annotated[Literal["refuse", "first"], BeforeValidator(_word)] = "refuse"

    def updated(self, values: Mapping[str, Any], where: str = "the options") -> Options:
        for key in values:
            if key not in Options.model_fields:
                raise OptionError(f"Unknown key {key!r} in {where}. {_suggest(str(key), Options.model_fields)}")
        try:
            return Options(**{**self.model_dump(exclude_unset=True), **values})
        except ValidationError as error:
            first = error.errors()[0]
            key = str(first["loc"][0])
            raise OptionError(f"Bad value {values[key]!r} for {key!r} in {where}: {first['msg']}.") from None


def _suggest(key: str, valid: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(key, list(valid), n=1, cutoff=0)[0]
    return f"The nearest valid one is {nearest!r}. All: {', '.join(valid)}."


def parse_switch(value: Any, key: str) -> bool:
    try:
        return value is not None and TypeAdapter(Switch).validate_python(value)
    except ValidationError:
        raise OptionError(f"Bad value {value!r} for {key!r}: expected true or false.") from None


def parse_mapping(value: Any, key: str) -> dict[str, Any]:
    """Options as a dict or, as a command line gives them, as JSON text."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except json.JSONDecodeError as error:
            raise OptionError(f'{key!r} is not JSON such as {{"timeout": 600}}: {error}.') from None
    if value is not None and not isinstance(value, Mapping):
        raise OptionError(f"Bad value {value!r} for {key!r}: expected a dict of options.")
    return dict(value or {})


def switched(value: Any, where: str, base: Options | None = None) -> Options | None:
    """The options after a switch that is true, false, a dict of options or unset. None means that the format is off."""
    if value is None:
        return base
    if isinstance(value, Mapping) or (isinstance(value, str) and value.lstrip().startswith("{")):
        return (base or Options()).updated(parse_mapping(value, where), where)
    return (base or Options()) if parse_switch(value, where) else None


def from_deepspeed_config(config: Mapping[str, Any]) -> Options | None:
    """The options that a DeepSpeed config sets, over those of the environment."""
    _refuse_near_misses(config)
    options = switched(config.get(FLAG), FLAG, switched(os.environ.get(VARIABLE) or None, VARIABLE))
    return options and options.updated(parse_mapping(config.get(CONFIG), CONFIG), CONFIG)


def _refuse_near_misses(config: Mapping[str, Any]) -> None:
    # DeepSpeed ignores keys that it does not know, so a slip would silently give stock checkpoints.
    for key, value in config.items():
        if key not in (FLAG, CONFIG) and difflib.get_close_matches(key.lower(), [FLAG, CONFIG], cutoff=0.85):
            raise OptionError(f"Unknown key {key!r} in the DeepSpeed config. {_suggest(key, [FLAG, CONFIG])}")
        if isinstance(value, Mapping) and FLAG in value:
            raise OptionError(f"{FLAG!r} is inside {key!r} in the DeepSpeed config. Move it to the top level.")
