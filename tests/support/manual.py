"""The manual's pages, and a way to run their blocks as they are written."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

from tests.support.stock import command

ROOT = Path(__file__).parents[2]
PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
# The blocks that no test runs, by their page and a piece of their text, with the reason.
NOT_RUN = {
    ("README", "pip install ."): "It installs, and starts this suite. test_packaging.py and .ci/run do the same.",
    ("README", "llamafactory-cli"): "It needs the framework's own environment. tests/frameworks runs it there.",
    ("contributing", "scripts/setup.sh"): "It starts this suite.",
    ("contributing", "tests.soak"): "It takes many minutes. test_soak.py and test_model.py run fewer rounds.",
    ("contributing", "tests.differential"): "It installs packages. test_sample.py runs some of the cases.",
    ("contributing", "test-standin.sh"): "It compiles the stand-in. .ci/run ends with it.",
    ("fast-recovery", "TCPStore"): "It serves until it is killed. tests/elastic_restarts.py runs it.",
    ("fast-recovery", "torchrun"): "It needs several nodes. tests/elastic_restarts.py runs it on CPUs.",
    ("format", "unified_manifest.json"): "A listing of files.",
    ("frameworks", "llamafactory-cli"): "It needs the framework's own environment. tests/frameworks runs it there.",
    ("performance", "benchmarks.live"): "A benchmark, which takes minutes and gigabytes.",
    ("reshard", "torchrun"): "It needs 8 GPUs and the reader's script. The tutorial does the same on CPUs.",
    ("selftest", "torchrun"): "It needs 8 GPUs. tests/selftest runs it on CPUs.",
    ("storage", "FSSPEC_S3"): "It needs Amazon's key service.",
    ("trainer", "torchrun"): "It needs 8 GPUs and the reader's script. test_launchers.py runs all three on CPUs.",
}
_FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.DOTALL | re.MULTILINE)


class Block(NamedTuple):
    page: str
    language: str
    text: str

    def run(self, swaps=(), **names):
        """Run it in the current folder. `swaps` replace what cannot be had here. Returns a Python block's names."""
        text = self.text
        for old, new in dict(swaps).items():
            assert old in text, old
            text = text.replace(old, str(new))
        assert not re.search(r"://(?!runs/)", text), "only the tests' own bucket may be used"
        if self.language == "python":
            exec(compile(text, str(PAGES[self.page]), "exec"), names)
            return names
        for line in text.replace("\\\n", " ").splitlines():
            program, *words = shlex.split(line, comments=True)
            assert program == "unified-ckpt", line
            command(*words)


def blocks():
    return [Block(page, *found[1:]) for page, path in PAGES.items() for found in _FENCE.findall(path.read_text())]


def prose(page):
    return _FENCE.sub("", PAGES[page].read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
