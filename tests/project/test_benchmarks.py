"""The benchmarks take minutes, so these only check that they still fit the package."""

import importlib.util
import pkgutil
import re

import pytest

import benchmarks
from benchmarks import goodput, offline, scale


@pytest.mark.parametrize("name", [module.name for module in pkgutil.iter_modules(benchmarks.__path__)])
def test_a_benchmark_imports(name):
    assert importlib.import_module(f"benchmarks.{name}").__doc__


def test_the_imports_that_the_offline_benchmark_subtracts_exist():
    for name in re.findall(r"unified_ckpt[\w.]+", offline.IMPORTS["ours"]):
        assert importlib.util.find_spec(name), name


def test_the_scale_benchmark_plans_a_small_job(capsys):
    shapes = {"model.norm.weight": (1 << 16,), "lm_head.weight": (1024, 1024)}
    scale.resumed(scale.saved(shapes, 3, 4, 1), shapes, 3, 0, 2, 1)
    assert "opens 2 files and reads 1.000x what it needs" in capsys.readouterr().out


def test_goodput_is_youngs_formula_for_blocking_saves(capsys):
    """A failure every 10,000 s, saves and loads of 50 s and restarts of 100 s lose 5% + 5% + 0.5% + 1%."""
    goodput.main(["--failures-a-day", "8.64", "--gigabytes", "50", "--storage-speed", "1", "--restart", "100"])
    assert "| Blocking saves to shared storage | 88.5% |" in capsys.readouterr().out
