"""What a resume that chooses its own checkpoint does about one that has diverged."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal

from unified_ckpt.errors import DivergedError
from unified_ckpt.manager.descent import Save
from unified_ckpt.source import Source

# As the option `on_divergence`. With "warn", the load goes on and says so.
Policy = Literal["warn", "stop", "go_back"]


def refuse(source: Source, policy: Policy, older: Iterable[tuple[str, Save]]) -> None:
    """Raise if the checkpoint has diverged. `older` are the paths and saves that the search would try next."""
    found = source.divergence()
    if found is None or policy == "warn":
        return
    good = next((path for path, save in older if not save.diverged), None)
    if good is None:
        advice = " No earlier checkpoint is good. To load this one all the same, give its own path."
    elif policy == "stop":
        advice = (
            f" The last one before that is {good}. Change what made the run diverge. Then resume from that path, or "
            'set the option on_divergence to "go_back".'
        )
    else:
        advice = ""
    raise DivergedError(f"{source.path} has diverged: {found}.{advice}")
