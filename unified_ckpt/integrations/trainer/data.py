"""Data loaders that start at a given sample, whatever the batch settings that got there."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from accelerate.data_loader import BatchSamplerShard, DataLoaderShard, SeedableRandomSampler, skip_first_batches
from torch.utils.data import BatchSampler, IterableDataset, RandomSampler, SequentialSampler

from unified_ckpt.integrations.trainer.position import DataPosition, deal


class LoaderInfo:
    """What can be told about a prepared training loader."""

    def __init__(self, loader: Any, batch_size: int) -> None:
        self.loader = loader
        batches: Any = getattr(loader, "batch_sampler", None)
        self.shard = batches if isinstance(batches, BatchSamplerShard) else None
        batches = batches if self.shard is None else batches.batch_sampler
        self.sampler: Any = getattr(batches, "sampler", None)
        self.drop_last = getattr(batches, "drop_last", False)
        self.streamed = isinstance(getattr(loader, "dataset", None), IterableDataset)
        plain = type(batches) is BatchSampler and batches.batch_size == batch_size
        # Whether batches are consecutive runs of the sampler's order, which we can deal out ourselves.
        self.portable = plain and isinstance(loader, DataLoaderShard) and not self.streamed

    def epoch_samples(self, round_size: int, rounds: int | None) -> int | None:
        padded = self.shard is not None and self.shard.even_batches
        if self.portable and not (padded or self.drop_last):
            return len(self.sampler)
        return None if rounds is None else rounds * round_size

    def caveat(self, resized: bool) -> str | None:
        """Why the resumed run may see the samples in another order."""
        if type(self.sampler) is RandomSampler:
            return "use_seedable_sampler is off, so the shuffle cannot be repeated"
        if not resized:
            return None
        if self.streamed:
            by_shard = isinstance(self.loader, DataLoaderShard) and hasattr(self.loader.dataset, "n_shards")
            return "the stream is split among workers or ranks" if by_shard or self.loader.num_workers > 1 else None
        if self.portable and isinstance(self.sampler, SeedableRandomSampler | SequentialSampler):
            return None
        chooser = self.loader if self.sampler is None else self.sampler
        return f"the order of {type(chooser).__name__} may depend on the batch size and the rank count"

    def keeps_workers(self) -> bool:
        """Whether persistent workers are running from an earlier epoch."""
        return getattr(getattr(self.loader, "base_dataloader", self.loader), "_iterator", None) is not None

    def dealt(self, position: DataPosition, order_rng: torch.Tensor) -> Any:
        """A loader over the rest of the position's epoch."""
        loader = skip_first_batches(self.loader, 0)
        rank, ranks = (0, 1) if self.shard is None else (self.shard.process_index, self.shard.num_processes)
        loader.batch_sampler.batch_sampler = _Dealt(self.sampler, position, order_rng, rank, ranks)
        return loader


class _Dealt:
    def __init__(self, sampler: Any, position: DataPosition, order_rng: torch.Tensor, rank: int, ranks: int) -> None:
        self.sampler, self.position, self.order_rng, self.rank, self.ranks = sampler, position, order_rng, rank, ranks
        self.batch_size, self.num_processes = position.batch.round // ranks, ranks

    def __len__(self) -> int:
        return -(-self.position.samples_left(self.position.samples) // self.position.batch.round)

    def __iter__(self) -> Iterator[list[int]]:
        position = self.position
        # Some samplers shuffle with the global generator, right after the loader has drawn its workers' seed.
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(self.order_rng)
            draw_worker_seed()
            order = list(self.sampler)
        end = position.samples + position.samples_left(position.samples)
        for start in range(position.samples, end, position.batch.total):
            for places in deal(min(position.batch.total, end - start), position.batch, self.ranks)[
                self.rank :: self.ranks
            ]:
                yield [order[(start + place) % len(order)] for place in places]


def draw_worker_seed() -> None:
    """Advance the global generator as a DataLoader does when it starts."""
    torch.empty((), dtype=torch.int64, device="cpu").random_()


class Rest(IterableDataset):
    """A stream from `count` samples in. The `skip` of Hugging Face's streams would turn their shuffling off."""

    def __init__(self, dataset: Any, count: int) -> None:
        self.dataset, self.count = dataset, count

    def __iter__(self) -> Iterator[Any]:
        return islice(iter(self.dataset), self.count, None)

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
