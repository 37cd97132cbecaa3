"""Which save is newer. Descent decides, then the step, and the clock last.

Retention deletes most of a save's ancestors, so a link to its parent is not enough. The saves of one launch of a job
are in the order of their ids, and each save lists the last one that it comes after in each earlier launch.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

import xxhash

from unified_ckpt.conventions import folder_names
from unified_ckpt.format.finiteness import DIVERGED
from unified_ckpt.format.manifest import Manifest, Summary
from unified_ckpt.format.tensor_table import RUN_PREFIX

# For each launch, the id of a save. It stands for that save and for all that the launch made before it.
Horizon = dict[str, str]
# Beyond this many, launches that have no save left in the folder are dropped from a horizon.
_MOST_LAUNCHES = 100
# The id of a checkpoint that has none. It sorts before all others.
_NO_ID = "0"


@dataclass
class Save:
    """A committed checkpoint, as far as its place in a run goes."""

    # Of its folder, inside the run's.
    name: str
    # Sorts by the clock, but always after the saves that its job knew of.
    id: str
    step: int | None
    # The launch that made it. A save that does not say counts as a launch of its own.
    launch: str
    # The id of its run, and of the save that its process last made or resumed from. Empty if it does not say.
    run: str = ""
    follows: str = ""
    # Its ancestors, and the branches that were left when its run was resumed from an earlier save.
    after: Horizon = field(default_factory=dict)
    # Other runs' saves that were in plain sight when its run started afresh here. It may expire them.
    saw: Horizon = field(default_factory=dict)
    # The ids of the saves that had been committed under the same name.
    replaced: list[str] = field(default_factory=list)
    # Whether retention must leave it alone, and whether it is taken as the newest only if there is no other.
    protected: bool = False
    aside: bool = False
    # Whether its save found that a trained weight had become NaN or infinite.
    diverged: bool = False

    @classmethod
    def of(cls, name: str, manifest: Summary | Manifest) -> Save:
        def fact(key: str) -> str:
            return manifest.job.get(RUN_PREFIX + key, "")

        return cls(
            name,
            manifest.id,
            folder_names.step_of(name, manifest.step),
            launch=fact("launch") or manifest.id,
            run=fact("id"),
            follows=fact("follows"),
            after=_parse_horizon(fact("after")),
            saw=_parse_horizon(fact("saw")),
            replaced=fact("replaced").split(),
            # Under another name, it is a copy that the user made in order to keep it.
            protected=manifest.pinned or manifest.name != name.rpartition("/")[2],
            aside=manifest.pinned and not fact("milestone"),
            diverged=DIVERGED in manifest.job,
        )

    @classmethod
    def by_name(cls, name: str, save_id: str = "") -> Save:
        """A stock checkpoint, or one of ours whose manifest cannot be read."""
        launch = "folder-" + xxhash.xxh3_64_hexdigest(ascii(name).encode())
        return cls(name, save_id or _NO_ID, folder_names.step_of(name), launch)

    @property
    def has_id(self) -> bool:
        return self.id != _NO_ID

    def facts(self) -> dict[str, str]:
        """The keys of the manifest's `job` that `of` reads."""
        facts = {
            "id": self.run,
            "launch": self.launch,
            "follows": self.follows,
            "after": _horizon_text(self.after),
            "saw": _horizon_text(self.saw),
            "replaced": " ".join(self.replaced),
            "milestone": "true" if self.protected and not self.aside else "",
        }
        return {RUN_PREFIX + key: text for key, text in facts.items() if text}

    def comes_after(self, other: Save) -> bool:
        if self.launch == other.launch:
            return self.id > other.id
        return _covers(self.after, other)

    def knows(self, other: Save) -> bool:
        """Whether the other is an earlier save of this run, or one that it chose to start afresh beside."""
        return self.comes_after(other) or _covers(self.saw, other)

    def has_left(self, other: Save) -> bool:
        """Whether this line forked from the other's launch before the other was saved, and never saw it."""
        forked = other.launch != self.launch and other.launch in self.after
        return forked and not self.comes_after(other) and not other.comes_after(self)

    def has_higher_step(self, other: Save) -> bool:
        return self.step is not None and other.step is not None and self.step > other.step

    def is_related(self, other: Save) -> bool:
        """Whether the two lines have a launch in common."""
        return bool({self.launch, *self.after} & {other.launch, *other.after})


@dataclass
class Line:
    """Where this process's next save in one folder will stand in its run. The fields are those of `Save`."""

    run: str = ""
    follows: str = ""
    after: Horizon = field(default_factory=dict)
    saw: Horizon = field(default_factory=dict)
    # The save that the process last resumed from, and whether that is in this folder.
    resumed: Save | None = None
    resumed_here: bool = False
    # Whether the process has taken stock of the folder since it started or resumed.
    looked: bool = False
    # The data folders that were there when it did. Later ones are of a job that lived beside it.
    found_at_start: set[str] = field(default_factory=set)
    # Whether this rank was the one that looked at its machine's view of the folder, in the last save.
    leads_view: bool = False

    def continued_elsewhere(self) -> Line:
        """The same line, for a folder in which the process has not saved yet."""
        return Line(self.run, self.follows, dict(self.after), resumed=self.resumed)

    def next_save(self, name: str, save_id: str, launch: str) -> Save:
        return Save(name, save_id, None, launch, self.run or save_id, self.follows, dict(self.after), dict(self.saw))

    def go_on_from(self, save: Save) -> None:
        self.run = save.run
        if not save.aside:
            self.follows = save.id

    def resume_from(self, save: Save) -> None:
        self.run, self.follows = (save.run or save.id, save.id) if save.has_id else ("", "")
        self.after = _joined(self.after, save.after, _horizon([save]))
        self.saw = _joined(self.saw, save.saw)
        self.resumed, self.resumed_here, self.looked = save, True, False

    def learn_from(self, others: Collection[Line]) -> None:
        self.after = _joined(self.after, *(other.after for other in others))
        self.saw = _joined(self.saw, *(other.saw for other in others))

    def take_stock(self, visible: Collection[Save], data_ids: Iterable[str]) -> None:
        """Decide which of the saves in sight the run leaves behind. It never gets a say over any others."""
        if (resumed := self.resumed) is not None:
            # A save that does not record its line cannot tell which others its run has seen.
            left = [save for save in visible if not resumed.run or not save.has_id or resumed.is_related(save)]
            self.after = _joined(self.after, _horizon(left))
        if not self.resumed_here:
            self.saw = _joined(self.saw, _horizon(visible))
        if len(self.after) + len(self.saw) > _MOST_LAUNCHES:
            present = {save.launch for save in visible}
            self.after = {launch: last for launch, last in self.after.items() if launch in present}
            self.saw = {launch: last for launch, last in self.saw.items() if launch in present}
        self.found_at_start = set(data_ids)
        self.looked = True


def newest_first(saves: Iterable[Save]) -> list[Save]:
    """A save's own ancestors come before the branches that it left. The saves must have different names."""
    # A copy has the id of its original, and goes after it.
    left = sorted(saves, key=lambda save: (save.id, not save.protected, folder_names.numbers(save.name)), reverse=True)
    descendants = Counter(save.name for save in left for other in left if other.comes_after(save))
    ordered: list[Save] = []
    while left:
        parents = [save for save in left if ordered and save.id == ordered[-1].follows]
        # Only a made-up manifest can close a cycle, which leaves no tip.
        tips = parents or [save for save in left if not descendants[save.name]] or left
        highest = max((save.step for save in tips if save.step is not None), default=None)
        chosen = next(save for save in tips if save.step in (None, highest))
        left = [save for save in left if save is not chosen]
        descendants.subtract(save.name for save in left if chosen.comes_after(save))
        ordered.append(chosen)
    return ordered


def _covers(horizon: Mapping[str, str], save: Save) -> bool:
    return save.launch in horizon and save.id <= horizon[save.launch]


def _horizon(saves: Iterable[Save]) -> Horizon:
    return _joined(*({save.launch: save.id} for save in saves))


def _joined(*horizons: Mapping[str, str]) -> Horizon:
    return dict(sorted(pair for horizon in horizons for pair in horizon.items()))


def _horizon_text(horizon: Mapping[str, str]) -> str:
    return " ".join(f"{launch}:{last}" for launch, last in horizon.items())


def _parse_horizon(text: str) -> Horizon:
    return {launch: last for launch, _, last in (word.partition(":") for word in text.split())}
