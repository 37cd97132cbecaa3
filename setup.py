"""Adds the start-up hook, which has to lie beside the package and not inside it. The rest is in setup.cfg."""

import os

from setuptools import setup
from setuptools.command.build_py import build_py

STARTUP_HOOK = "unified_ckpt.pth"


class BuildWithStartupHook(build_py):
    def run(self) -> None:
        super().run()
        # An editable wheel takes nothing from the build folder. It is packed from the folder to install in.
        folder = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        self.copy_file(STARTUP_HOOK, os.path.join(folder, STARTUP_HOOK))


setup(cmdclass={"build_py": BuildWithStartupHook})
