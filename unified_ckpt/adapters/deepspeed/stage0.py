"""Engines that shard nothing: the bare optimizer, and the two 16-bit wrappers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any

import torch

from unified_ckpt.adapters.sharding import Cut, FlatParameter, Run, window_runs

CutOf = Callable[[torch.Tensor], Cut]


class Wrapper:
    """Where one of DeepSpeed's optimizer wrappers keeps its state. This base is for an engine with none."""

    def __init__(self, engine: Any) -> None:
        self.engine, self.wrapper = engine, engine.optimizer

    @property
    def optimizer(self) -> Any:
        return None

    def flat_params(self, cut_of: CutOf) -> Iterator[FlatParameter]:
        return iter(())

    def begin_save(self, wait_for_all: Callable[[], None]) -> None:
        """Have the effects on the engine that DeepSpeed's own save has. All ranks call."""

    def begin_load(self) -> None:
        """Drop gradients, and whatever copies of the weights would go stale."""

    def finish_load(self) -> None:
        """Give all ranks the weights of which each has loaded its share."""


class Bare(Wrapper):
    @property
    def optimizer(self) -> Any:
        return self.wrapper

    def flat_params(self, cut_of: CutOf) -> Iterator[FlatParameter]:
        for group in self.optimizer.param_groups:
            for param in group["params"]:
                yield FlatParameter.of(param, cut_of(param), self.optimizer, group)


class WithMasters(Wrapper):
    @property
    def optimizer(self) -> Any:
        return self.wrapper.optimizer

    def begin_load(self) -> None:
        self.wrapper.zero_grad()
        self.wrapper.overflow = False


class Unfused(WithMasters):
    def flat_params(self, cut_of: CutOf) -> Iterator[FlatParameter]:
        for group, params, masters in zip(
            self.optimizer.param_groups, self.wrapper.fp16_groups, self.wrapper.fp32_groups
        ):
            for param, master in zip(params, masters):
                yield FlatParameter(
                    master, self.optimizer, group, [param], [Run.whole(cut_of(param), working=param.detach())]
                )


class Fused(WithMasters):
    def flat_params(self, cut_of: CutOf) -> Iterator[FlatParameter]:
        wrapper = self.wrapper
        for group, params, master in zip(self.optimizer.param_groups, wrapper.fp16_groups, wrapper.fp32_groups_flat):
            runs = window_runs([cut_of(param) for param in params], end_to_end(params), params, 0, master.numel())
            yield FlatParameter(master, self.optimizer, group, params, runs)


def end_to_end(params: list[torch.Tensor]) -> list[int]:
    return [0, *accumulate(param.numel() for param in params)][:-1]
