"""A DeepSpeed engine as fragments. DeepSpeed's private attributes are touched only in this package."""

from unified_ckpt.adapters.deepspeed.engine import EngineJob
from unified_ckpt.adapters.deepspeed.experts import AUTOEP_WATCHERS
from unified_ckpt.adapters.deepspeed.progress import STEP_WATCHERS
from unified_ckpt.adapters.deepspeed.releases import REQUIRED_NAMES

# A class, one of its methods, and a wrapper that takes the stock method first.
WATCHERS = STEP_WATCHERS + AUTOEP_WATCHERS

__all__ = ["REQUIRED_NAMES", "WATCHERS", "EngineJob"]
