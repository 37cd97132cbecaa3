"""What the ranks see of one path. On node-local disks, each node sees another folder there."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from unified_ckpt.comm import RankGroup
from unified_ckpt.storage import Store


class FolderViews:
    """Chooses one rank for each view of a folder, so that a thousand ranks do not all list it. All ranks call.

    A view is a machine's mount of the folder. Several views may still be of one shared disk.
    No message is sent if `view_of_rank` already numbers the ranks' identities of the folder.
    """

    def __init__(self, comm: RankGroup, store: Store, view_of_rank: list[int] | None = None) -> None:
        self.comm = comm
        self.view_of_rank = view_of_rank or comm.kinds(store.identity())
        # The first rank of each view.
        self.leaders = [self.view_of_rank.index(view) for view in range(max(self.view_of_rank) + 1)]
        self.is_leader = comm.rank in self.leaders

    def survey(self, look: Callable[[], Any]) -> list[Any]:
        """What `look` finds in each rank's view, by rank."""
        found, numbers = self.comm.distinct(look() if self.is_leader else None)
        return [found[numbers[self.leaders[view]]] for view in self.view_of_rank]

    def distinct(self, look: Callable[[], Any]) -> list[Any]:
        """The different things that `look` finds, rank 0's first."""
        return list({id(view): view for view in self.survey(look)}.values())
