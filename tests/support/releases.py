"""Which releases are installed, and skipping what they lack."""

from importlib.metadata import version

import pytest
from packaging.version import Version


def before(**releases):
    """Whether any of these libraries is older than the release given."""
    return any(Version(version(library)) < Version(first) for library, first in releases.items())


def needs(feature, **releases):
    wanted = " and ".join(f"{library} {first}" for library, first in releases.items())
    return pytest.mark.skipif(before(**releases), reason=f"{feature} needs {wanted}")


def require(feature, **releases):
    """The same inside a test, or inside one of its ranks."""
    if before(**releases):
        pytest.skip(needs(feature, **releases).kwargs["reason"])
