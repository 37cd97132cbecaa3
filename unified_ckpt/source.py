"""The two ends of a load: a `Source` of stored boxes, and the `Adapter` of a live job."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Protocol

import torch

from unified_ckpt.fragment import Capture, Catalog, Finiteness, Fragment, Key, OptimizerInfo
from unified_ckpt.geometry import Box, Shape, flat_boxes

Progress = Callable[[int], None]


class Source(ABC):
    """A checkpoint in any format. If it was opened by a rank group, all ranks call its methods together."""

    # Where it is, and the name of its format, such as "unified" or "deepspeed".
    path: str
    format: str
    catalog: Catalog
    # Buffers and sections of small state of which the ranks held different copies.
    varies: Collection[Key] = ()
    # Of another program's files: what the user says that they do not, what the user should know of them, and why
    # optimizer state that was trained is not among the tensors.
    facts: Mapping[str, Any] = {}
    notes: Sequence[str] = ()
    lacks_optimizer: str | None = None
    # What its save found of NaN and infinite values. None if it did not look.
    finiteness: Finiteness | None = None
    # Files such as config.json that an importer made. They go over any that lie beside the checkpoint.
    side_files: Mapping[str, bytes] = {}
    # The further models of the checkpoint by name, and the name of this one if it is such a part.
    parts: Mapping[str, Source] = {}
    part: str | None = None

    @property
    def label(self) -> str:
        """What messages call it."""
        return self.path if self.part is None else f"{self.path} (part {self.part!r})"

    def models(self) -> dict[str | None, Source]:
        """This one under None, and then its parts."""
        return dict([(None, self), *self.parts.items()])

    def divergence(self) -> str | None:
        """A clause that names the weights, if this model or one of its parts is known to have diverged."""
        for part, model in self.models().items():
            if model.finiteness and model.finiteness.diverged:
                return model.finiteness.describe() + ("" if part is None else f" of the part {part!r}")
        return None

    @abstractmethod
    def fill(self, fragments: Sequence[Fragment], rank: int | None = None) -> None:
        """Fill each fragment's `data` in place, casting if need be. With `rank`, prefer that rank's own copies."""

    @abstractmethod
    def states(self, rank: int | None = None) -> dict[str, Any]:
        """The small state by section: the first rank's, or that of `rank`."""

    @abstractmethod
    def verify(self, progress: Progress | None = None) -> None:
        """Check every stored byte, reporting the bytes done."""

    def meet(self, job: Adapter | None, request: Request) -> None:  # noqa: B027
        """Learn from the job that loads, or do without one, what the files do not say. May change the catalog."""

    def check(self, keys: Iterable[Key], progress: Progress | None = None) -> None:  # noqa: B027
        """Test the checksums of these tensors, in a format where `fill` cannot do that as it reads."""

    def stored_with(self, key: Key) -> Key:
        """One key for all tensors whose values lie in the same bytes, as Adam's two rounded moments do."""
        return key

    def stored_bytes(self, key: Key) -> int:
        return self.catalog.tensors[key].nbytes

    def section(self, name: str) -> Any:
        """One of the first rank's sections, or None."""
        return self.states().get(name)

    def has_section(self, name: str) -> bool:
        return name in self.states()

    @cached_property
    def optimizer(self) -> OptimizerInfo | None:
        fields = self.section("optimizer")
        return None if fields is None else OptimizerInfo(**fields)

    def fill_range(self, flats: Mapping[Key, torch.Tensor], start: int, rank: int | None = None) -> None:
        """Fill flat tensors with the row-major ranges that begin at the element `start`."""
        fragments = []
        for key, flat in flats.items():
            boxes = flat_boxes(self.catalog.tensors[key].shape, start, start + len(flat))
            views = flat.split([box.volume for box in boxes])
            fragments += [Fragment(key, box, view.view(box.size)) for box, view in zip(boxes, views)]
        self.fill(fragments, rank)

    def read(self, key: Key) -> torch.Tensor:
        info = self.catalog.tensors[key]
        tensor = torch.empty(info.shape, dtype=info.dtype, device="cpu")
        self.fill([Fragment(key, Box.whole(info.shape), tensor)])
        return tensor


@dataclass(frozen=True)
class Spelling:
    """How the caller of a load asks for each way to go on, as a phrase for messages. None where it cannot."""

    not_strict: str | None = "pass strict=False"
    without_optimizer: str | None = "pass load_optimizer_states=False"
    first_rank_state: str | None = 'pass rank_state="first"'
    new_settings: str | None = 'pass optimizer_settings="new"'

    @classmethod
    def as_keys_of(cls, where: str) -> Spelling:
        """For a caller whose options are the keys of a dict, such as a section of a config."""
        return cls(
            not_strict=f'set "strict" to false in {where}',
            without_optimizer=f'set "load_optimizer_states" to false in {where}',
            first_rank_state=f'set "rank_state" to "first" in {where}',
            new_settings=f'set "optimizer_settings" to "new" in {where}',
        )


def advise(phrase: str | None, sentence: str) -> str:
    """A sentence to end a message with, around one of a `Spelling`'s phrases. Nothing if the caller lacks it."""
    return "" if phrase is None else " " + sentence.format(phrase)


@dataclass(frozen=True)
class Request:
    """What a load restores besides the weights."""

    optimizer: bool = True
    scheduler: bool = True
    # Counters and data position.
    progress: bool = True
    # The random generators.
    rng: bool = True
    # Whether a tensor or a setting that does not fit is an error, or is left as it is with a warning.
    strict: bool = True
    # As the options of these names.
    optimizer_settings: Literal["keep", "new"] = "keep"
    rank_state: Literal["refuse", "first"] = "refuse"
    spelling: Spelling = Spelling()


@dataclass
class Match:
    """A checkpoint held against a job."""

    source: Source
    request: Request
    # The small state by section: this rank's own if `same_ranks`, and otherwise the first rank's.
    states: dict[str, Any]
    # The stored name of each live tensor that will be loaded.
    names: dict[str, str]
    # Whether each rank has the place that the rank of its number had.
    same_ranks: bool
    # Whether, beyond that, the layout is the same, so that each holds the boxes that it did.
    same_cuts: bool = False


class Restore(Protocol):
    """A planned load. Nothing has changed until `begin`."""

    # Why the load must be refused, and what it will go on without.
    problems: list[str]
    warnings: list[str]
    # This rank's. They are small state, so the catalog does not list them among the weights.
    sparse_buffers: list[str]

    def begin(self) -> list[Fragment]:
        """Mark the job as half loaded, make room for the state, and list what to fill under the stored names."""

    def finish(self) -> None:
        """Spread the loaded weights and set the small state. May use the job's collectives."""


class Adapter(Protocol):
    """A live job, as fragments."""

    module: torch.nn.Module

    @property
    def device(self) -> torch.device: ...

    def process_groups(self) -> list[torch.distributed.ProcessGroup]:
        """The groups on which this rank trains."""

    def group_names(self) -> list[list[str]]:
        """The names in each of the optimizer's groups, in their original order."""

    def padded_shapes(self) -> dict[str, Shape]:
        """The true shapes of the tensors of which this rank holds declared padding."""

    def describe(self) -> Catalog:
        """This rank's parameters and buffers."""

    def check_between_steps(self) -> None:
        """Raise if gradients are half accumulated."""

    def begin_save(self, wait_for_all: Callable[[], None]) -> None:
        """Have the effects on the job that its stock save has. May use the job's collectives, after `wait_for_all`."""

    def capture(self, *, optimizer: bool = True, omit: Collection[str] = ()) -> Capture: ...

    def hold_steps(self, wait: Callable[[], object]) -> list[Any]:
        """Hooks that make the next optimizer step call `wait` first."""

    def steps_alone_change_state(self) -> bool:
        """Whether separate masters and elementwise state are known to stay as they are until the next step."""

    def expect(self, saved: Catalog) -> None:
        """From now on, describe the tensors that their modules resize in a load with the shapes that they will have."""

    def plan_restore(self, match: Match) -> Restore: ...

    def mark_half_loaded(self) -> None:
        """From now on the job refuses to step or to be saved."""

    def mark_whole(self) -> None:
        """Undo `mark_half_loaded`."""
