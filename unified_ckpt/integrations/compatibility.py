"""Whether the installed release of a library still has every name that our hooks rely on."""

from __future__ import annotations

import functools
import importlib
import inspect
import pkgutil
import re
from collections.abc import Iterable, Iterator
from typing import Any

from packaging.version import Version

from unified_ckpt.errors import UnsupportedError, listing, warn_once

# The first and the last minor release that the tests have run on.
TESTED = {
    "torch": ("2.6", "2.13"),
    "deepspeed": ("0.16", "0.20"),
    "transformers": ("4.57", "5.27"),
    "accelerate": ("1.10", "1.16"),
}

# A row of `REQUIRED_NAMES`: the first release that has the names, their owner as "module:attribute", and the names.
# A name is an attribute, or a function with the parameters that it must begin with: "train(resume_from_checkpoint)".
Requirement = tuple[str, str, str]

# For each library that could not be hooked, what has moved.
_faults: dict[str, list[str]] = {}


def is_hooked(library: str) -> bool:
    """False once a fault has been found."""
    return library not in _faults


def require(library: str) -> None:
    """Refuse a job that needs the hooks of this library, if they could not go in."""
    if not is_hooked(library):
        first, last = TESTED[library]
        raise UnsupportedError(
            f"unified_ckpt cannot hook into {library} {_release(library)}:{listing(_faults[library])}\n"
            f"Upgrade unified_ckpt, use {library} {first} to {last}, or switch unified_checkpoint off."
        )


def record_faults(library: str, faults: list[str]) -> None:
    if is_hooked(library):
        warn_once(
            f"unified_ckpt cannot hook into {library} {_release(library)}. Jobs with the switch on will be refused."
        )
    _faults.setdefault(library, []).extend(faults)


def forget_faults() -> None:
    _faults.clear()


def warn_if_untested(*libraries: str) -> None:
    for library in libraries:
        _warn_if_untested(library, _release(library))


def moved_names(requirements: Iterable[Requirement]) -> list[str]:
    """A line for each name that is gone or takes other parameters."""
    return [line for requirement in requirements for line in _moved(*requirement)]


def _release(library: str) -> Version:
    return Version(Version(importlib.import_module(library).__version__).base_version)


def _warn_if_untested(library: str, release: Version) -> None:
    first, last = TESTED[library]
    if not Version(first).release <= release.release[:2] <= Version(last).release:
        warn_once(
            f"unified_ckpt has not been tested with {library} {release}, only with {first} to {last}. "
            "Try a short save and resume before a long run."
        )


def _moved(since: str, place: str, names: str) -> Iterator[str]:
    library = re.split("[.:]", place)[0]
    if _release(library) < Version(since):
        return
    label = place.replace(":", ".")
    try:
        owner = pkgutil.resolve_name(place)
    except (ImportError, AttributeError):
        yield f"{label} is gone"
        return
    for entry in names.split():
        name, is_function, parameters = entry.removesuffix(")").partition("(")
        exists = hasattr(owner, name) or (not is_function and name in _attributes(owner))
        if not exists:
            yield f"{label}.{name} is gone"
        elif parameters:
            expected = parameters.split(",")
            found = _other_parameters(getattr(owner, name), expected)
            if found is not None:
                yield f"{label}.{name} takes ({', '.join(found)}), not ({', '.join(expected)})"


def _attributes(cls: Any) -> set[str]:
    """Instances do not exist yet, so their attributes are looked for in the source."""
    return _dotted_names(inspect.getfile(cls))


@functools.cache
def _dotted_names(path: str) -> set[str]:
    with open(path, encoding="utf-8") as file:
        return set(re.findall(r"\.(\w+)", file.read()))


def _other_parameters(function: Any, expected: list[str]) -> list[str] | None:
    """The function's parameters, or None if they begin with the expected ones."""
    parameters = [p for name, p in inspect.signature(function).parameters.items() if name != "self"]
    for wanted, parameter in zip(expected, parameters):
        if parameter.kind is parameter.VAR_POSITIONAL:  # another library's wrapper, which passes them on
            return None
        if parameter.name != wanted:
            break
    names = [parameter.name for parameter in parameters]
    return None if names[: len(expected)] == expected else names
