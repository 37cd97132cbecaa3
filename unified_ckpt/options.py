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

from unified_ckpt import variable
from unified_ckpt.errors import OptionError
from unified_ckpt.fragment import Precision

# The key that switches the format on, the key that holds the options, and the environment's switch.
FLAG = "unified_checkpoint"
CONFIG = "unified_checkpoint_config"
VARIABLE = variable.NAME
DEFAULT_TIMEOUT = 1800.0
LEAST_ASYNC_MEMORY = 64 << 20
_SECONDS_IN = {"s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}


def _as_seconds(value: Any) -> Any:
    """From a number, a `timedelta`, or text such as "30 min"."""
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, str) and (match := re.fullmatch(r"([\d.]+) *([a-z]+)", _as_word(value))):
        number, unit = match.groups()
        if unit not in _SECONDS_IN:
            raise ValueError(f"expected seconds, or a number with one of the units {', '.join(_SECONDS_IN)}")
        return float(number) * _SECONDS_IN[unit]
    return _not_a_bool(value)


def _not_a_bool(value: Any) -> Any:
    """pydantic would take True for 1."""
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _enough_for_async(size: ByteSize) -> ByteSize:
    if size < LEAST_ASYNC_MEMORY:
        raise ValueError(f"a background save needs at least {LEAST_ASYNC_MEMORY >> 20}MiB ({LEAST_ASYNC_MEMORY} bytes)")
    return size


def _as_word(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _as_path_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _all_as_none(value: Any) -> Any:
    return None if _as_word(value) == "all" else value


_AnyCase = BeforeValidator(_as_word)
Switch = Annotated[bool, _AnyCase]
Count = Annotated[int, BeforeValidator(_not_a_bool), Field(ge=1)]
Seconds = Annotated[float, BeforeValidator(_as_seconds), Field(gt=0, allow_inf_nan=False)]
AsyncMemory = Annotated[ByteSize, BeforeValidator(_not_a_bool), AfterValidator(_enough_for_async)]


class Options(BaseModel):
    """Everything that a user can set. Values may be given as text, as a command line or a YAML file has them."""

    model_config = ConfigDict(frozen=True, extra="forbid", str_strip_whitespace=True)

    # Each save also writes the whole optimizer state as one file.
    gather_optimizer: Switch = False
    # A save returns once it has a copy of the state, and writes in the background.
    async_save: Switch = False
    # The most host memory for a rank's copy, such as "4GiB". None is its share of half the free memory.
    async_memory: AsyncMemory | None = None
    # How many checkpoints of a run to keep. None, or "all", keeps them all.
    keep_last: Annotated[Count | None, BeforeValidator(_all_as_none)] = None
    # On node-local disks, how many other nodes also keep each rank's file.
    peer_copies: Annotated[int, BeforeValidator(_not_a_bool), Field(ge=0)] = 0
    # How long a rank waits for the others.
    timeout: Seconds = DEFAULT_TIMEOUT
    # Trainer: each checkpoint also holds the weight files that `from_pretrained` opens.
    save_model_weights: Switch = True
    # Trainer, on another rank count: keep the saved global batch, or take the "new" one that the arguments give.
    global_batch: Annotated[Literal["keep", "new"], _AnyCase] = "keep"
    # Trainer: the folder or URL that checkpoints go to, in place of `output_dir`.
    remote_dir: Annotated[str, Field(min_length=1)] | None = None
    # Lossy if false: weights are stored in training precision, in place of their fp32 masters.
    save_master_weights: Switch = True
    # Lossy unless "exact": the precision that the optimizer's moments are stored in.
    optimizer_precision: Annotated[Precision, _AnyCase] = "exact"
    # Trainer: resume from the newest whole checkpoint if there is one, and otherwise start.
    auto_resume: Switch = False
    # Trainer: a fast folder on each node, which is saved to this often, beside the durable saves.
    local_dir: Annotated[str, BeforeValidator(_as_path_text), Field(min_length=1)] | None = None
    local_save_steps: Count = 1
    # On a load: refuse a checkpoint that does not fit, or load what fits and warn of the rest.
    strict: Switch = True
    # On a load: restore the optimizer, or leave it new.
    load_optimizer_states: Switch = True
    # On a load: keep the saved learning rate, weight decay and so on, or take the job's "new" ones.
    optimizer_settings: Annotated[Literal["keep", "new"], _AnyCase] = "keep"
    # On a load that reshards: refuse state that differed by rank, or give all ranks the "first" rank's.
    rank_state: Annotated[Literal["refuse", "first"], _AnyCase] = "refuse"
    # When `auto_resume` or a list of places meets a diverged save: "stop" and name the last good one, or "go_back".
    on_divergence: Annotated[Literal["stop", "go_back"], _AnyCase] = "stop"

    def updated(self, values: Mapping[str, Any], where: str = "the options") -> Options:
        """A copy with these values, checked. `where` tells an error's reader where they were given."""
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
        raise OptionError(
            f"Bad value {value!r} for {key!r}: expected true or false. {_nearest_switch(value)}"
        ) from None


def _nearest_switch(value: Any) -> str:
    word = str(value).strip().lower()
    # An option's name in place of its JSON, as in UNIFIED_CHECKPOINT=async_save.
    if options := difflib.get_close_matches(word, Options.model_fields, n=1):
        return f'Options are given as JSON: {{"{options[0]}": ...}}.'
    words = [known for known in (*variable.ON_WORDS, *variable.OFF_WORDS) if len(known) > 1 or known.isdigit()]
    nearest = difflib.get_close_matches(word, words, n=1, cutoff=0.4) or ["true"]
    return f"The nearest valid one is {nearest[0]!r}."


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
    from_environment = switched(os.environ.get(VARIABLE) or None, VARIABLE)
    options = switched(config.get(FLAG), FLAG, from_environment)
    if options is None:
        return None
    return options.updated(parse_mapping(config.get(CONFIG), CONFIG), CONFIG)


def _refuse_near_misses(config: Mapping[str, Any]) -> None:
    # DeepSpeed ignores keys that it does not know, so a slip would silently give stock checkpoints.
    for key, value in config.items():
        if key not in (FLAG, CONFIG) and difflib.get_close_matches(key.lower(), [FLAG, CONFIG], cutoff=0.85):
            raise OptionError(f"Unknown key {key!r} in the DeepSpeed config. {_suggest(key, [FLAG, CONFIG])}")
        if isinstance(value, Mapping) and FLAG in value:
            raise OptionError(f"{FLAG!r} is inside {key!r} in the DeepSpeed config. Move it to the top level.")
