"""What travels among ranks: messages through the job's store, and tensors on the host or on training's groups."""

from unified_ckpt.comm.group import BackgroundRankGroup, RankGroup

__all__ = ["BackgroundRankGroup", "RankGroup"]
