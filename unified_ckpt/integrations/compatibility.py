"""What `enable()` does: check the installed releases, and then put every hook in."""

from __future__ import annotations

import functools
import importlib
import inspect
import os
import pkgutil
import re
from collections.abc import Iterator
from typing import Any

from packaging.version import Version

from unified_ckpt.errors import UnsupportedError, listing, log
from unified_ckpt.integrations.patching import Patches

# The first and the last minor release that the tests have run on.
TESTED = {
    "torch": ("2.6", "2.13"),
    "deepspeed": ("0.16", "0.20"),
    "transformers": ("4.57", "5.27"),
    "accelerate": ("1.10", "1.16"),
}


def install(patches: Patches) -> None:
    for library in TESTED:
        _warn_if_untested(library, _release(library))
    try:
        from unified_ckpt.adapters import deepspeed
        from unified_ckpt.integrations import accelerator, engine, trainer
    except ImportError as error:
        raise _refusal([str(error)]) from error
    if moved := [
        line
        for required in (*deepspeed.REQUIRED_NAMES, *trainer.REQUIRED_NAMES, *accelerator.REQUIRED_NAMES)
        for line in _moved(*required)
    ]:
        raise _refusal(moved)
    for integration in (engine, trainer, accelerator):
        integration.install(patches)


def _release(library: str) -> Version:
    return Version(Version(importlib.import_module(library).__version__).base_version)


@functools.cache
def _warn_if_untested(library: str, release: Version) -> None:
    first, last = TESTED[library]
    tested = Version(first).release <= release.release[:2] <= Version(last).release
    if not tested and os.environ.get("LOCAL_RANK", "0") in ("0", "-1"):
        log.warning(
            f"unified_ckpt has not been tested with {library} {release}, only with {first} to {last}. "
            "Try a short save and resume before a long run."
        )


def _moved(since: str, place: str, names: str) -> Iterator[str]:
    """A name is an attribute, or a function with the parameters that it must begin with."""
    if _release(re.split("[.:]", place)[0]) < Version(since):
        return
    label = place.replace(":", ".")
    try:
        owner = pkgutil.resolve_name(place)
    except (ImportError, AttributeError):
        yield f"{label} is gone"
        return
    for name, called, parameters in re.findall(r"(\w+)(\(([\w,]*)\))?", names):
        if not (hasattr(owner, name) or (not called and name in _attributes(owner))):
            yield f"{label}.{name} is gone"
        elif parameters and (found := _other_parameters(getattr(owner, name), parameters.split(","))) is not None:
            yield f"{label}.{name} takes ({', '.join(found)}), not ({parameters.replace(',', ', ')})"


def _attributes(cls: Any) -> set[str]:
    """Instances do not exist yet, so their attributes are looked for in the source."""
    return _dotted_names(inspect.getfile(cls))


@functools.cache
def _dotted_names(path: str) -> set[str]:
    with open(path, encoding="utf-8") as file:
        return set(re.findall(r"\.(\w+)", file.read()))


def _other_parameters(function: Any, expected: list[str]) -> list[str] | None:
    parameters = [p for name, p in inspect.signature(function).parameters.items() if name != "self"]
    for wanted, parameter in zip(expected, parameters):
        if parameter.kind is parameter.VAR_POSITIONAL:  # another library's wrapper, which passes them on
            return None
        if parameter.name != wanted:
            break
    names = [parameter.name for parameter in parameters]
    return None if names[: len(expected)] == expected else names


def _refusal(moved: list[str]) -> UnsupportedError:
    found = ", ".join(f"{library} {_release(library)}" for library in TESTED)
    tested = ", ".join(f"{library} {first} to {last}" for library, (first, last) in TESTED.items())
    return UnsupportedError(
        f"unified_ckpt cannot hook into the installed releases ({found}):{listing(moved)}\n"
        f"Nothing was changed. Upgrade unified_ckpt, or use {tested}."
    )
