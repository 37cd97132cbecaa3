"""The Transformers Trainer. Its private methods are touched only in this package."""

from unified_ckpt.integrations.patching import Patches
from unified_ckpt.integrations.trainer import arguments, hooks, preemption


def install(patches: Patches) -> None:
    for part in (arguments, hooks, preemption):
        part.install(patches)
