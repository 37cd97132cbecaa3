"""DeepSpeed's launcher, which `accelerate launch` also uses, gives other nodes only the variables that it knows."""

from __future__ import annotations

from typing import Any

from unified_ckpt import variable
from unified_ckpt.integrations.patching import Original, Patches


def export_to_other_nodes(runner_class: type, value: str) -> None:
    """Make every kind of multi-node runner (pdsh, Slurm, MPI) pass the variable on."""

    def construct(original: Original, runner: Any, *args: Any, **kwargs: Any) -> None:
        original(runner, *args, **kwargs)
        runner.add_export(variable.NAME, value)

    def add_export(original: Original, runner: Any, key: str, var: str) -> None:
        # The variable may also come from a `.deepspeed_env` file, where `accelerate launch` leaves those of every
        # earlier launch. The value that this launch was given wins.
        original(runner, key, variable.packed(value) if key.strip() == variable.NAME else var)

    patches = Patches()
    patches.wrap(runner_class, "__init__", construct)
    patches.wrap(runner_class, "add_export", add_export)
