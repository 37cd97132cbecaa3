"""The order in which a resume tries the folders of a run, and what it must say of those that it passes over."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

from unified_ckpt.conventions import folder_names
from unified_ckpt.errors import OptionError, some
from unified_ckpt.format.manifest import MANIFEST
from unified_ckpt.manager.descent import Save, newest_first
from unified_ckpt.manager.survey import Folder, Survey

_AFTER_ALL_IDS = "g"


@dataclass
class Ranking:
    survey: Survey
    # The save that the run's marker names, and the tags that a file such as `latest` names on the nodes.
    marked: Save | None
    pointed: Collection[str]
    pointer: str

    def __post_init__(self) -> None:
        folders = self.survey.folders
        # Beside Trainer's or Accelerate's folders, others hold such things as the final model.
        self._numbered = [] if self.pointed else folder_names.numbered(folders)
        places = (self._place(folders[name]) for name in self._numbered or folders)
        self.places = {save.name: save for save in places if save}

    def names(self) -> list[str]:
        """The folders to try, in order."""
        saves = [save for save in self.places.values() if self._is_worth_trying(save)]
        ordered = newest_first(save for save in saves if not save.aside)
        if len(self.pointed) == 1:
            (first,) = (self.places[tag] for tag in self.pointed)
            # A fallback stays within the run, while that has a save.
            rest = sorted(ordered, key=lambda save: not (first.is_related(save) or self.is_unreadable(save)))
            return [first.name, *(save.name for save in rest if save is not first)]
        ordered += newest_first(save for save in saves if save.aside)
        names = [save.name for save in ordered]
        tied = [save for save in ordered[:2] if not save.has_id and not self._numbered]
        if len(tied) == 2 and folder_names.numbers(names[0]) == folder_names.numbers(names[1]):
            raise OptionError(
                f"{self.survey.root.location} has no `latest` file, and nothing says which of {some(names)} is the "
                "newest. Give the path of one."
            )
        return names

    def warnings(self, name: str, tried: Collection[str]) -> list[str]:
        """For a resume from `name`. Those in `tried` have had a warning of their own."""
        taken, paths = self.places[name], {}
        for save in self.places.values():
            if save.name not in (name, *tried) and not save.aside and (reason := self._reason(taken, save)):
                paths[self.survey.root.path(save.name)] = reason
        for folder in self.survey.folders.values():
            other = folder.save
            if folder.name not in self.places and other and not other.aside and other.comes_after(taken):
                paths[folder.store.location] = "which was saved later, because the numbered folders beside it go first"
        reasons = dict.fromkeys(paths.values())
        return [f"Passing over {some(path for path in paths if paths[path] == why)}, {why}." for why in reasons]

    def is_unreadable(self, save: Save) -> bool:
        """Whether its manifest is missing or damaged, in a folder that holds no stock checkpoint instead."""
        folder = self.survey.folders[save.name]
        return not folder.saves and (folder.has_manifest or not folder.has_stock)

    def _place(self, folder: Folder) -> Save | None:
        """Where the folder stands in the run, as well as that can be told."""
        if (save := folder.save) and (save.has_id or folder.superseded or not folder.has_manifest):
            return save
        if self.marked and self.marked.name == folder.name:
            return replace(self.marked, step=folder_names.step_of(folder.name, self.marked.step))
        if folder.denied and not folder.data_ids:
            # It may be the newest, unless its name has a step that says otherwise.
            return Save.by_name(folder.name, _AFTER_ALL_IDS)
        if folder.has_manifest or folder.data_ids or folder.name in (*self._numbered, *self.pointed):
            return Save.by_name(folder.name, max(folder.data_ids, default=""))
        return None

    def _is_worth_trying(self, save: Save) -> bool:
        folder = self.survey.folders[save.name]
        if folder.save or save.name in (*self._numbered, *self.pointed, self.marked and self.marked.name):
            return True
        # Where a file says which save was the last, a folder that is closed to us is more likely one of logs.
        return bool(folder.denied) and (save.step is not None or not (self.marked or self.pointed))

    def _reason(self, taken: Save, other: Save) -> str | None:
        """Why `other` is not taken, if anything suggests that it is the newer."""
        folder = self.survey.folders[other.name]
        if folder.denied and not folder.data_ids and other.id == _AFTER_ALL_IDS:
            return None if taken.has_higher_step(other) else "which cannot be read"
        if taken.comes_after(other):
            left = other.has_higher_step(taken) and not self.is_unreadable(other)
            return "which has a higher step, because the run has since gone back to an earlier save" if left else None
        if other.comes_after(taken) or (taken.has_id and other.id > taken.id):
            claim = "which was saved later"
        elif other.has_higher_step(taken):
            claim = "which has a higher step"
        else:
            return None
        if self.is_unreadable(other):
            return f"{claim}, because it has no readable {MANIFEST}"
        if taken.name in self.pointed:
            return f"{claim}, because {self.pointer} does not name it"
        if taken.has_higher_step(other):
            return "which was saved later by the clock, because it has a lower step"
        return f"{claim}, because it is not on the line of the run's last save"
