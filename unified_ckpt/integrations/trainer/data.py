"""Data loaders that start at a given sample, whatever the batch settings that got there."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from accelerate.data_loader import BatchSamplerShard, DataLoaderShard, SeedableRandomSampler, skip_first_batches
from torch.utils.data import BatchSampler, IterableDataset, RandomSampler, SequentialSampler
from transformers.trainer_pt_utils import LengthGroupedSampler

from unified_ckpt.integrations.trainer import streams, trl_trainers
from unified_ckpt.integrations.trainer.position import DataPosition, ceil_div, deal

# Marks a loader that already starts at the right sample, so that Trainer must skip nothing.
POSITIONED = "_unified_positioned"
SPLIT_STREAM = "the stream is split among workers or ranks"


class LoaderInfo:
    """What can be told about a prepared training loader.

    `wrapped_later` says that Trainer will not train on this loader itself, as under sequence parallelism.
    """

    def __init__(self, loader: Any, batch_size: int, wrapped_later: bool = False) -> None:
        self.loader = loader
        batch_sampler: Any = getattr(loader, "batch_sampler", None)
        # What gives each rank its batches, if there are several ranks.
        self.shard: Any = None
        if isinstance(batch_sampler, BatchSamplerShard):
            self.shard = batch_sampler
            batch_sampler = batch_sampler.batch_sampler
        self.sampler: Any = getattr(batch_sampler, "sampler", None)
        self.drop_last = getattr(batch_sampler, "drop_last", False)
        self.streamed = isinstance(getattr(loader, "dataset", None), IterableDataset)
        # A subclass may only add to it, as sentence-transformers' does.
        cuts_in_order = getattr(type(batch_sampler), "__iter__", None) is BatchSampler.__iter__
        plain = cuts_in_order and batch_sampler.batch_size == batch_size
        # Such a sampler's order is made for the batches, and must not be dealt out in others.
        self.repeats_prompts = trl_trainers.repeats_prompts(self.sampler)
        # Whether batches are consecutive runs of the sampler's order, which we can deal out ourselves.
        self.portable = (
            plain
            and isinstance(loader, DataLoaderShard)
            and not (self.streamed or self.repeats_prompts or wrapped_later)
        )
        # For an order that depends on them: the per-device batch and the replicas that it is drawn for.
        self.order_layout: tuple[int, int] | None = None
        # Set by `track_stream`: what keeps a stream's position, or why one that has a state must be read again.
        self.stream: streams.TrackedStream | None = None
        self.stream_obstacle: str | None = None
        self._wrapped_later = wrapped_later

    def track_stream(self, ranks: int) -> None:
        """Keep the position of a stream, if it can tell its state."""
        if streams.stateful_dataset(self.loader) is None:
            return
        wrapped = "sequence parallelism wraps the loader" if self._wrapped_later else None
        self.stream_obstacle = wrapped or streams.loader_obstacle(self.loader)
        if self.stream_obstacle is None:
            self.stream = streams.TrackedStream(self.loader, ranks)

    @property
    def splits_stream(self) -> bool:
        """Whether a stream's order depends on the batch settings."""
        by_rank = isinstance(self.loader, DataLoaderShard) and hasattr(self.loader.dataset, "n_shards")
        return by_rank or self.loader.num_workers > 1

    @property
    def shuffle_seed(self) -> int | None:
        return getattr(self.sampler, "initial_seed", None)

    @shuffle_seed.setter
    def shuffle_seed(self, seed: int) -> None:
        self.sampler.initial_seed = seed

    @property
    def length_group(self) -> int | None:
        """Under `group_by_length`, the number that decides how many samples are sorted together."""
        shuffles_with_torch = type(self.sampler) is LengthGroupedSampler and self.sampler.generator is None
        return self.sampler.batch_size if shuffles_with_torch else None

    @length_group.setter
    def length_group(self, size: int) -> None:
        self.sampler.batch_size = size

    def epoch_samples(self, micro_total: int, micro_batches: int | None) -> int | None:
        """The samples that an epoch trains on, padding included. None if the loader has no length."""
        padded = self.shard is not None and self.shard.even_batches
        if self.portable and not (padded or self.drop_last):
            return len(self.sampler)
        return None if micro_batches is None else micro_batches * micro_total

    def caveat(self, resized: bool) -> str | None:
        """Why the resumed run may see the samples in another order."""
        if type(self.sampler) is RandomSampler:
            return "use_seedable_sampler is off, so the shuffle cannot be repeated"
        if not resized:
            return None
        if self.streamed:
            # For a tracked one, that depends on the position that was saved.
            return SPLIT_STREAM if self.splits_stream and self.stream is None else None
        if self.portable and isinstance(self.sampler, SeedableRandomSampler | SequentialSampler):
            return None
        chooser = self.loader if self.sampler is None else self.sampler
        return f"the order of {type(chooser).__name__} may depend on the batch size and the rank count"

    def keeps_workers(self) -> bool:
        """Whether persistent workers are running from an earlier epoch."""
        torch_loader = self.stream.torch_loader if self.stream else getattr(self.loader, "base_dataloader", self.loader)
        return getattr(torch_loader, "_iterator", None) is not None

    def rest_of_epoch(self, position: DataPosition, order_rng: torch.Tensor) -> Any:
        """A loader from the position to its epoch's end. `order_rng` is the generator's state to shuffle with."""
        rank, ranks = (0, 1) if self.shard is None else (self.shard.process_index, self.shard.num_processes)
        loader = skip_first_batches(self.loader, 0)  # Accelerate's way to copy a loader
        loader.batch_sampler.batch_sampler = RestOfEpoch(self.sampler, position, order_rng, rank, ranks)
        return loader


class RestOfEpoch:
    """A batch sampler that gives one rank its share of each step's samples."""

    def __init__(self, sampler: Any, position: DataPosition, order_rng: torch.Tensor, rank: int, ranks: int) -> None:
        self.sampler = sampler
        self.position = position
        self.order_rng = order_rng
        self.rank = rank
        # Accelerate reads these two.
        self.num_processes = ranks
        self.batch_size = position.batch.micro_total // ranks

    def __len__(self) -> int:
        return ceil_div(self.position.samples_left(self.position.samples), self.position.batch.micro_total)

    def __iter__(self) -> Iterator[list[int]]:
        order, batch, done = self._order(), self.position.batch, self.position.samples
        end = done + self.position.samples_left(done)
        for start in range(done, end, batch.total):
            micro_batches = deal(min(batch.total, end - start), batch, self.num_processes)
            for places in micro_batches[self.rank :: self.num_processes]:
                # Padding wraps around to the epoch's first samples, as Accelerate's does.
                yield [order[(start + place) % len(order)] for place in places]

    def _order(self) -> list[int]:
        # Some samplers shuffle with the global generator, right after the loader has drawn its workers' seed.
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(self.order_rng)
            draw_worker_seed()
            return list(self.sampler)


def draw_worker_seed() -> None:
    """Advance the global generator as a DataLoader does when it starts."""
    torch.empty((), dtype=torch.int64, device="cpu").random_()


class RestOfStream(IterableDataset):
    """A stream from `count` samples in. The `skip` of Hugging Face's streams would turn their shuffling off."""

    def __init__(self, dataset: Any, count: int) -> None:
        self.dataset = dataset
        self.count = count

    def __iter__(self) -> Iterator[Any]:
        return islice(iter(self.dataset), self.count, None)

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
