"""Python runs this at start-up. The device must be registered before torch first looks for one."""

import ctypes
import os
import sys

ctypes.CDLL(os.environ["STANDIN_LIBRARY"], mode=ctypes.RTLD_GLOBAL)

from tests.support.standin.frontend import install  # noqa: E402

install()
# pytest must be the first to import the tests' packages, to rewrite their assertions.
for name in [name for name in sys.modules if name.split(".")[0] == "tests"]:
    del sys.modules[name]
