"""Runs a command on the stand-in, with STANDIN_DEVICES devices or 8. Without a command, it only builds."""

import os
import sys

from tests.support.standin import environment

variables = environment(int(os.environ.get("STANDIN_DEVICES", 8)))
if command := sys.argv[1:]:
    os.execvpe(command[0], command, os.environ | variables)
