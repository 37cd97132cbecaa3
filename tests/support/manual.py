"""The manual's pages, and a way to run their blocks as they are written."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

from tests.support.stock import command

ROOT = Path(__file__).parents[2]
PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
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
