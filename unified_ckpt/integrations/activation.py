"""`enable()` and `disable()`: each library's hooks go in when the program imports that library.

This module imports neither torch nor the libraries, so a program pays only for what it uses.
"""

from __future__ import annotations

import importlib
import sys
from dataclasses import dataclass
from types import ModuleType

import wrapt

from unified_ckpt.integrations import compatibility, refusals
from unified_ckpt.integrations.patching import Installer, Patches


@dataclass(frozen=True)
class Integration:
    """The hooks that go in together."""

    library: str
    # The library's module that must have been imported. Transformers imports its modules only on first use.
    trigger: str
    # Our modules, each with `REQUIRED_NAMES` to check, `install(patches)` to call, or both.
    modules: tuple[str, ...]
    # What goes in instead if the library has moved something that the hooks need.
    fallback: Installer


INTEGRATIONS = (
    Integration(
        "deepspeed",
        "deepspeed",
        (
            "unified_ckpt.adapters.deepspeed",
            "unified_ckpt.integrations.engine",
            "unified_ckpt.integrations.zero_to_fp32",
        ),
        refusals.guard_engine,
    ),
    Integration(
        "accelerate", "accelerate", ("unified_ckpt.integrations.accelerate.hooks",), refusals.guard_accelerator
    ),
    Integration(
        "transformers",
        "transformers.training_args",
        ("unified_ckpt.integrations.trainer.arguments",),
        refusals.keep_arguments,
    ),
    Integration(
        "transformers",
        "transformers.trainer",
        ("unified_ckpt.integrations.trainer.hooks", "unified_ckpt.integrations.trainer.releases"),
        refusals.guard_trainer,
    ),
)


class _Activation:
    """From one `enable()` to the next `disable()`."""

    def __init__(self) -> None:
        self.pending = list(INTEGRATIONS)
        self.installed: list[Patches] = []
        # The modules whose code has run to its end. `sys.modules` also lists those that are half way.
        self.imported: set[str] = set()

    def start(self) -> None:
        for integration in INTEGRATIONS:
            for name in (*integration.modules, integration.trigger):
                wrapt.register_post_import_hook(self._after_import, name)

    def stop(self) -> None:
        # wrapt cannot unregister a hook, so ours stay and find nothing to do.
        self.pending.clear()
        while self.installed:
            self.installed.pop().undo()
        compatibility.forget_faults()

    def _after_import(self, module: ModuleType) -> None:
        self.imported.add(module.__name__)
        while integration := next(filter(self._is_ready, self.pending), None):
            self.pending.remove(integration)
            self.installed.append(Patches())
            _install(integration, self.installed[-1])

    def _is_ready(self, integration: Integration) -> bool:
        # If one of our own modules is what imports the library, its hooks can go in only when that module is whole.
        half_imported = [name for name in integration.modules if name in sys.modules and name not in self.imported]
        return integration.trigger in self.imported and not half_imported


def _install(integration: Integration, patches: Patches) -> None:
    """This runs inside the program's `import`, which must not fail for a job that leaves the switch off."""
    library = integration.library
    compatibility.warn_if_untested("torch", library)
    try:
        modules = [importlib.import_module(name) for name in integration.modules]
        faults = compatibility.moved_names(row for module in modules for row in getattr(module, "REQUIRED_NAMES", ()))
        if not faults and compatibility.is_hooked(library):
            for module in modules:
                if hasattr(module, "install"):
                    module.install(patches)
            return
    except Exception as error:
        faults = [f"{type(error).__name__}: {error}"]
    patches.undo()
    compatibility.record_faults(library, faults)
    refusals.install(integration.fallback, patches, library)


_activation: _Activation | None = None


def enable() -> None:
    """Hook into DeepSpeed, Transformers and Accelerate, each as soon as the program has imported it.

    Call it before building arguments, parsers or engines. A second call does nothing. Checkpoints change only for
    jobs that switch `unified_checkpoint` on.

    Example:
        unified_ckpt.enable()
        args = transformers.TrainingArguments("runs/a", unified_checkpoint=True)
    """
    global _activation
    if _activation is None:
        _activation = _Activation()
        _activation.start()


def disable() -> None:
    """Undo `enable()`: take every hook out, and put none into the libraries that are imported later.

    Example:
        unified_ckpt.disable()
    """
    global _activation
    if _activation is not None:
        _activation.stop()
        _activation = None
