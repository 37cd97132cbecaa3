"""The Transformers Trainer. Its private methods are touched only in this package."""

from unified_ckpt.integrations.patching import Patches
from unified_ckpt.integrations.trainer import arguments, hooks, releases
from unified_ckpt.integrations.trainer.releases import REQUIRED_NAMES as REQUIRED_NAMES


def install(patches: Patches) -> None:
    for part in (arguments, hooks, releases):
        part.install(patches)
