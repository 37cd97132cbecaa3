"""A DeepSpeed engine as fragments. DeepSpeed's private attributes are touched only in this package."""

from unified_ckpt.adapters.deepspeed.engine import EngineJob
from unified_ckpt.adapters.deepspeed.experts import AUTOEP_WATCHER
from unified_ckpt.adapters.deepspeed.progress import step_watchers

__all__ = ["AUTOEP_WATCHER", "EngineJob", "step_watchers"]
