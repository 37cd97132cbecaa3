"""The benchmarks take minutes, so these only check that they still fit the package."""

import importlib.util
import pkgutil
import re
from types import SimpleNamespace

import pytest

import benchmarks
from benchmarks import coordination, engine, fsdp, goodput, measuring, offline, report, scale, slow_storage
from tests.support.ranks import run_ranks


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


@pytest.mark.slow
def test_a_tiny_job_fills_the_rows_of_the_engine_the_bucket_and_the_light_ranks(
    tmp_path, s3_server, s3_url, monkeypatch
):
    settings = SimpleNamespace(millions=0.5, stage=2, rounds=1, tokens=None, url=s3_url)

    def work(*phases):
        figures = measuring.Figures(rest=0)
        for phase in phases:
            phase(figures, tmp_path, settings)
        return dict(figures)

    with slow_storage.DelayingProxy(s3_server.port) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        figures = run_ranks(2, work, engine.saving, fsdp.saving_to_a_bucket)[0]
        figures |= run_ranks(1, work, fsdp.resuming_from_a_bucket)[0]
    figures |= coordination.measure(tmp_path / "light", size=24, rounds=1)
    run = {
        "figures": figures,
        "hardware": "A test",
        "millions": 0.5,
        "save_ranks": 2,
        "resume_ranks": 1,
        "light_ranks": 24,
    }
    text = report.text(run)
    assert "| 24 ranks: exchanges in a save | 4 | 4, met |" in text
    measured = ("Engine: save", "Engine: blocked", "Engine: gather", "S3")
    for contest in report.CONTESTS:
        assert (f"| {contest.task} | {contest.against} |" in text) == contest.task.startswith(measured)
