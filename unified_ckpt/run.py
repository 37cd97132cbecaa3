"""`python -m unified_ckpt.run train.py ARGS`: `enable()`, and then an unmodified script."""

import os
import runpy
import sys

import unified_ckpt

USAGE = "usage: python -m unified_ckpt.run SCRIPT [ARGS]\n       python -m unified_ckpt.run -m MODULE [ARGS]"


def main() -> None:
    words = sys.argv[1:]
    # DeepSpeed's launcher puts this before the script's name, although it is meant for the script.
    launcher = [words.pop(0)] if words and words[0].startswith(("--local_rank=", "--local-rank=")) else []
    if words[:1] in (["-h"], ["--help"]):
        print(USAGE)
        return
    as_module = words[:1] == ["-m"]
    if not words[as_module:]:
        sys.exit(USAGE)
    target, *arguments = words[as_module:]
    if not (as_module or os.path.exists(target)):
        sys.exit(f"unified_ckpt.run: there is no script {target!r}.\n{USAGE}")
    unified_ckpt.enable()
    sys.argv = [target, *launcher, *arguments]
    if as_module:
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.realpath(target))
        runpy.run_path(target, run_name="__main__")


if __name__ == "__main__":
    main()
