"""What `unified_ckpt.pth` runs when Python starts with `UNIFIED_CHECKPOINT` set.

Every program in that environment runs this, pip included. So it judges no value, and it imports only the standard
library until the program imports a library that we serve. Other packages may not even be on the path yet.
"""

from __future__ import annotations

import functools
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from unified_ckpt import variable
from unified_ckpt.errors import log

_SERVED_LIBRARIES = ("torch", "deepspeed", "accelerate", "transformers")


@functools.cache  # in a virtual environment, Python reads each .pth file twice
def install() -> None:
    """Get ready to call `enable()`, unless the variable says "off"."""
    value = variable.unpacked(os.environ[variable.NAME])
    os.environ[variable.NAME] = value
    if variable.normalized(value) != "0":
        sys.meta_path.insert(0, _FirstImportFinder(value))


class _FirstImportFinder:
    """Puts the hooks in just before the first served library is imported, and then leaves."""

    def __init__(self, value: str) -> None:
        self._value = value

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _SERVED_LIBRARIES:
            return None
        sys.meta_path.remove(self)
        try:
            _hook_libraries(self._value)
        except ImportError as error:
            # pip hides the environment's packages from an isolated build, which may import a torch of its own.
            log.warning("%s has no effect in this process: %s", variable.NAME, error)
        # The search starts again, so that wrapt's finder sees this import too.
        return importlib.util.find_spec(name)


def _hook_libraries(value: str) -> None:
    import wrapt

    from unified_ckpt.integrations.activation import enable

    def announce_after_joining(original: Any, instance: None, args: Any, kwargs: Any) -> None:
        original(*args, **kwargs)
        from unified_ckpt.comm import roll_call

        roll_call.announce(value)

    def hook_process_groups(module: ModuleType) -> None:
        wrapt.wrap_function_wrapper(module, "init_process_group", announce_after_joining)

    def hook_launcher(module: ModuleType) -> None:
        from unified_ckpt.integrations import launcher

        launcher.export_to_other_nodes(module.MultiNodeRunner, value)

    enable()
    wrapt.register_post_import_hook(hook_process_groups, "torch.distributed.distributed_c10d")
    wrapt.register_post_import_hook(hook_launcher, "deepspeed.launcher.multinode_runner")
