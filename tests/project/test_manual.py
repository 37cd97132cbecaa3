"""The manual's links, names and flags. test_manual_examples.py runs its blocks."""

import re

import pytest
import typer

import unified_ckpt
from tests.support.manual import PAGES, ROOT, anchors, prose
from unified_ckpt.cli.app import app
from unified_ckpt.options import Options


def links(page):
    return [target for target in re.findall(r"\]\(([^)]+)\)", prose(page)) if "://" not in target]


def first_column(page):
    """The names in code type in the first column of a page's first table."""
    table = re.search(r"^\|---.*\n((?:\|.*\n)+)", prose(page), re.MULTILINE)[1]
    return sorted(name for row in table.splitlines() for name in re.findall(r"`(\w+)`", row.split("|")[1]))


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for link in links(page):
        path, _, anchor = link.partition("#")
        target = PAGES[page].parent / path if path else PAGES[page]
        assert target.exists() and (not anchor or anchor in anchors(target.stem)), link


@pytest.mark.parametrize("page", PAGES)
def test_the_scripts_and_tests_that_a_page_names_exist(page):
    text = PAGES[page].read_text()
    named = re.findall(r"\b(?:scripts|examples|benchmarks|tests)/[\w/]+\.\w+", text)
    named += [module.replace(".", "/") for module in re.findall(r"-m ((?:benchmarks|tests)\.[\w.]+)", text)]
    missing = [name for name in named if not any((ROOT / f"{name}{suffix}").exists() for suffix in ("", ".py"))]
    missing += [name for name in re.findall(r"\btest_\w+\.py", text) if not any(ROOT.glob(f"tests/**/{name}"))]
    assert missing == []


def test_the_readme_leads_to_the_index_and_that_to_every_page():
    assert "docs/index.md" in links("README")
    assert {f"{page}.md" for page in PAGES.keys() - {"README", "index"}} <= set(links("index"))


def test_the_architecture_page_names_each_layer_and_only_files_that_exist():
    package = ROOT / "unified_ckpt"
    named = set(re.findall(r"`(?!unified_ckpt/)([\w/]+(?:/|\.py))`", prose("architecture")))
    assert [name for name in named if not (package / name).exists()] == []
    assert {f"{path.parent.name}/" for path in package.glob("*/__init__.py")} <= named


def test_the_public_names_are_those_listed():
    assert first_column("names") == sorted(unified_ckpt.__all__)
    assert all(hasattr(unified_ckpt, name) for name in unified_ckpt.__all__)


def test_every_error_and_option_has_its_row():
    errors = [name for name in unified_ckpt.__all__ if name.endswith("Error") and name != "CheckpointError"]
    assert first_column("errors") == sorted(errors)
    assert first_column("options") == sorted(Options.model_fields)


def test_commands_in_the_text_have_the_flags_that_they_are_given():
    commands = typer.main.get_command(app).commands
    quoted = [found for page in PAGES for found in re.findall(r"`unified-ckpt (\w+)([^`]*)`", prose(page))]
    assert len(quoted) > 5
    for name, rest in quoted:
        known = {flag for parameter in commands[name].params for flag in parameter.opts}
        assert set(re.findall(r"--[\w-]+", rest)) <= known, (name, rest)


def test_the_selftests_table_has_its_flags():
    flags = {flag for parameter in typer.main.get_command(app).commands["selftest"].params for flag in parameter.opts}
    assert set(re.findall(r"^\| `(--[\w-]+)", prose("selftest"), re.MULTILINE)) == flags
