"""Each mistake gets one clear error on every rank, and nothing saved is lost."""

import json

import pytest
import torch
import torch.distributed as dist

import unified_ckpt
from tests.support.engines import Layout, assert_continues, make_engine, resume_run, save_run, train
from tests.support.faults import names_in
from tests.support.ranks import error_of, run_ranks
from unified_ckpt.options import Options, from_deepspeed_config


def flip(path):
    content = bytearray(path.read_bytes())
    content[8 + int.from_bytes(content[:8], "little")] ^= 4
    path.write_bytes(content)


@pytest.mark.slow
@pytest.mark.parametrize(
    "damage, words",
    [
        (flip, "does not match its checksum"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "bytes, not"),
        (lambda path: path.unlink(), "is missing"),
    ],
    ids=["flipped", "truncated", "deleted"],
)
def test_a_damaged_file_is_named_on_every_rank(tmp_path, damage, words):
    save_run(Layout(2, 2), tmp_path)
    file = next(tmp_path.glob("*/*/rank-00001.safetensors"))
    damage(file)
    for kind, message in run_ranks(3, lambda: error_of(make_engine(Layout(3, 3)).load_unified, tmp_path)):
        assert kind is unified_ckpt.CorruptCheckpointError and str(file) in message and words in message


@pytest.mark.slow
@pytest.mark.parametrize("stage", [0, 2, 3])
def test_a_job_that_was_half_loaded_cannot_step_or_save_until_a_load_succeeds(tmp_path, stage):
    save_run(Layout(2, 2), tmp_path / "bad")
    unbroken = save_run(Layout(2, 2), tmp_path / "good")
    flip(next(tmp_path.glob("bad/*/*/rank-00001.safetensors")))

    def work():
        engine = make_engine(Layout(2, stage), seed=2)
        assert error_of(engine.load_unified, tmp_path / "bad")[0] is unified_ckpt.CorruptCheckpointError
        for call in (engine.save_unified, engine.save_checkpoint):
            assert error_of(call, tmp_path / "mix")[0] is unified_ckpt.JobStateError
        assert error_of(train, engine, [0])[0] is unified_ckpt.JobStateError
        engine.load_unified(tmp_path / "good")
        return train(engine, range(3, 6))

    assert run_ranks(2, work)[0] == pytest.approx(unbroken.losses, abs=1e-4)
    assert not (tmp_path / "mix").exists()


def test_wrong_calls_are_refused_on_every_rank_and_lose_nothing(tmp_path):
    folder = tmp_path / "runs"
    unbroken = save_run(Layout(2, 2), folder)
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos" / "cat.png").write_bytes(b"cat")

    def work():
        engine, last = make_engine(Layout(2, 2)), dist.get_rank() == 1
        save = lambda **keywords: error_of(engine.save_unified, folder, **{"tag": "global_step3"} | keywords)  # noqa: E731
        return {
            "nearest valid one is 'gather_optimizer'": save(gather_optimiser=True),
            "'keep_last'": save(**{"keep_last": 0} if last else {}),
            "same tag": save(tag=f"rank{dist.get_rank()}"),
            "'../out' is not a plain name": save(tag="../out"),
            "'/tmp' is not a plain name": save(tag="/tmp"),
            "client_state['meters'][1]": save(client_state={"meters": [1, object() if last else 2]}),
            f"Did you mean {folder}?": error_of(engine.load_unified, tmp_path / "run"),
            "cat.png": error_of(engine.load_unified, tmp_path / "photos"),
            "global_step3?": error_of(engine.load_unified, folder, "global_step4"),
        }

    first, second = run_ranks(2, work)
    assert first == second
    for words, (_, message) in first.items():
        assert words in message
    assert names_in(folder) == ["global_step3", "latest"]
    assert_continues(resume_run(Layout(2, 2), folder), unbroken, 0)


def test_names_stay_text(tmp_path):
    folder = tmp_path / "a [b]* é"
    unbroken = save_run(Layout(1, 2), folder, save={"tag": "best {1}?"})
    (folder / "latest").write_bytes("\ufeffbest {1}?\r\n".encode())
    assert_continues(resume_run(Layout(1, 2), folder), unbroken, 0)


def test_an_engine_that_cannot_be_saved_is_refused_when_it_is_built():
    def with_stray_parameter(model):
        return [{"params": [*model.parameters(), torch.nn.Parameter(torch.ones(3))]}]

    def work():
        on = {"unified_checkpoint": True}
        return (
            error_of(make_engine, Layout(2, 0, config=on), groups=with_stray_parameter)[1],
            error_of(make_engine, Layout(2, 2, config={"unified_checkpoint": {"time_out": 5}}))[1],
        )

    for stray, misspelt in run_ranks(2, work):
        assert "shape (3,) that is not in the model" in stray and "'timeout'" in misspelt


@pytest.mark.parametrize(
    "typed, expected",
    [
        *((value, {}) for value in [True, "true", "True", " TRUE ", "yes", "on", 1, "1", {}]),
        *((value, None) for value in [False, "false", "No", 0, None]),
        ({"gather_optimizer": "yes", "keep_last": "3"}, {"gather_optimizer": True, "keep_last": 3}),
        ({"timeout": "5 min", "keep_last": "all", "global_batch": "New"}, {"timeout": 300, "global_batch": "new"}),
        (json.dumps({"timeout": 1e3}), {"timeout": 1000}),
    ],
)
def test_values_as_people_type_them(typed, expected):
    options = from_deepspeed_config({"unified_checkpoint": typed})
    assert (options and options.model_dump()) == (None if expected is None else Options().model_dump() | expected)


@pytest.mark.parametrize(
    "config, words",
    [
        ({"unified_checkpoint": "auto"}, "'auto' for 'unified_checkpoint'"),
        ({"unified_checkpoint": {"keep_last": True}}, "'keep_last'"),
        ({"unified_checkpoint": {"timeout": "soon"}}, "'timeout'"),
        ({"unified_checkpoint": {"timeout": -1}}, "'timeout'"),
        ({"unified_checkpoint": "{timeout: 5}"}, "is not JSON"),
        ({"unified_checkpoints": True}, "nearest valid one is 'unified_checkpoint'"),
        ({"Unified-Checkpoint": True}, "nearest valid one is 'unified_checkpoint'"),
        ({"checkpoint": {"unified_checkpoint": True}}, "Move it to the top level"),
    ],
)
def test_a_bad_value_or_a_misplaced_key_is_named(config, words):
    with pytest.raises(unified_ckpt.OptionError, match=words):
        from_deepspeed_config(config)
