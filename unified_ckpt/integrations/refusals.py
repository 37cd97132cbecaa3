"""What goes into a library that cannot be hooked: jobs with the switch on are refused, and the others run as stock.

These few patches use public names where there are any, since private ones are what has moved. Imports are inside the
functions, because `enable()` imports this module.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from unified_ckpt.errors import log
from unified_ckpt.integrations.compatibility import require
from unified_ckpt.integrations.patching import Installer, Original, Patches


def install(guard: Installer, patches: Patches, library: str) -> None:
    try:
        guard(patches)
    except Exception as error:
        log.error(f"unified_ckpt cannot tell which jobs of {library} want it. They write stock checkpoints: {error}")


def guard_engine(patches: Patches) -> None:
    from deepspeed import DeepSpeedEngine

    def construct(original: Original, engine: Any, *args: Any, **kwargs: Any) -> None:
        original(engine, *args, **kwargs)
        # The public `config` may be a path.
        config = getattr(getattr(engine, "_config", None), "_param_dict", None) or engine.config
        if _is_on(None, config if isinstance(config, Mapping) else {}):
            require("deepspeed")

    for name in ("save_unified", "load_unified"):
        patches.set(DeepSpeedEngine, name, lambda *args, **kwargs: require("deepspeed"))
    patches.wrap(DeepSpeedEngine, "__init__", construct)


def guard_accelerator(patches: Patches) -> None:
    from accelerate import Accelerator

    def construct(
        original: Original, accelerator: Any, *args: Any, unified_checkpoint: Any = None, **kwargs: Any
    ) -> None:
        original(accelerator, *args, **kwargs)
        accelerator._unified_switch = unified_checkpoint

    def prepare(original: Original, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_on(getattr(accelerator, "_unified_switch", None), _deepspeed_config(accelerator.state)):
            require("accelerate")
        return original(accelerator, *args, **kwargs)

    patches.wrap(Accelerator, "__init__", construct)
    patches.wrap(Accelerator, "prepare", prepare)
    patches.wrap(Accelerator, "save_state", prepare)


def keep_arguments(patches: Patches) -> None:
    """The arguments must still take the switch, for `guard_trainer` to see it."""
    from unified_ckpt.integrations.trainer.arguments import add_fields

    add_fields(patches)


def guard_trainer(patches: Patches) -> None:
    from transformers import Trainer

    def train(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        # False is the field's default, so it does not overrule the DeepSpeed config or the environment.
        if _is_on(getattr(trainer.args, "unified_checkpoint", None) or None, _deepspeed_config(trainer.args)):
            require("transformers")
        return original(trainer, *args, **kwargs)

    patches.wrap(Trainer, "train", train)


def _deepspeed_config(owner: Any) -> Mapping[str, Any]:
    plugin = getattr(owner, "deepspeed_plugin", None)
    return plugin.deepspeed_config if plugin else {}


def _is_on(switch: Any, deepspeed_config: Mapping[str, Any]) -> bool:
    from unified_ckpt.options import FLAG, from_deepspeed_config, switched

    return switched(switch, FLAG, from_deepspeed_config(deepspeed_config)) is not None
