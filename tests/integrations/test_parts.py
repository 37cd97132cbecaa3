"""Several models in one checkpoint, with one commit."""

import copy
import json

import deepspeed
import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from transformers import TrainerCallback

import unified_ckpt
from tests.support import models, spec_reader
from tests.support.engines import Layout, make_engine
from tests.support.faults import MANIFEST, data_file, files_under, flip, on_nodes
from tests.support.oracle import assert_same_state, torch_state
from tests.support.parts import ActorCritic, Average
from tests.support.plain import train_plain, wrapped
from tests.support.ranks import error_of, logged, run_ranks
from tests.support.trainers import resumed_copy, run_trainer
from unified_ckpt import CorruptCheckpointError, JobStateError, MismatchError, OptionError


def job_of(seed, stages=(2, 3)):
    return ActorCritic(*(Layout(dist.get_world_size(), stage) for stage in stages), seed)


def trained_on(job):
    state, job.losses = job.state(), []
    for _ in range(2):
        job.advance()
    return state, job.losses, job.state()


def unbroken_run(folder, **options):
    job = job_of(1)
    for _ in range(3):
        job.advance()
    saved = job.save(folder, **options)
    result = trained_on(job)
    saved.wait()
    return result


def resumed_run(folder, stages=(2, 3)):
    job = job_of(2, stages)
    job.load(folder)
    return trained_on(job)


def assert_goes_on(resumed, unbroken):
    assert_same_state(resumed[0], unbroken[0])
    assert resumed[1] == pytest.approx(unbroken[1], abs=1e-4)
    for key in (key for key in unbroken[2] if key.startswith(("ema/", "average/"))):
        torch.testing.assert_close(resumed[2][key], unbroken[2][key], atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    return folder, run_ranks(2, unbroken_run, folder, gather_optimizer=True)[0]


def test_an_actor_a_critic_and_an_average_go_from_two_ranks_to_three(saved):
    for resumed in run_ranks(3, resumed_run, saved[0], stages=(3, 1)):
        assert_goes_on(resumed, saved[1])


def test_each_part_opens_with_its_own_step_and_optimizer_file(saved):
    checkpoint, state = unified_ckpt.open(saved[0]), saved[1][0]
    checkpoint.verify()
    assert list(checkpoint.parts) == ["average", "critic", "ema"]
    assert (checkpoint.step, checkpoint.parts["critic"].step) == (3, 6)
    assert torch.equal(checkpoint.parts["average"].weights["shadow.1"], state["average/1"])
    gathered = torch.load(saved[0] / "global_step3" / "optimizer-critic.pt", weights_only=True)
    assert torch.equal(gathered["state"]["up.weight"]["exp_avg"], state["exp_avg/up.weight of the critic"])
    by_the_spec = spec_reader.read(saved[0] / "global_step3", "ema")["weight", "up.weight"]
    assert torch.equal(torch.tensor(by_the_spec), state["ema/up.weight"])


def test_in_the_background_on_node_local_disks(tmp_path):
    unbroken = on_nodes(tmp_path, "ab", lambda: unbroken_run("run", async_save=True, gather_optimizer=True))[0]
    assert_goes_on(on_nodes(tmp_path, "bca", resumed_run, "run")[0], unbroken)


@pytest.mark.slow
def test_in_a_bucket(s3_url):
    unbroken = run_ranks(2, unbroken_run, s3_url, async_save=True)[0]
    assert_goes_on(run_ranks(3, resumed_run, s3_url)[0], unbroken)


def test_lossy_options_cover_all_parts(tmp_path):
    state = run_ranks(1, unbroken_run, tmp_path, optimizer_precision="bf16")[0][0]
    critic = unified_ckpt.open(tmp_path).parts["critic"]
    assert critic.lossy["optimizer_precision"] == "bf16"
    rounded = state["exp_avg/up.weight of the critic"].bfloat16().float()
    assert torch.equal(critic.optimizer_state["up.weight"]["exp_avg"], rounded)


def test_a_part_that_was_not_saved_or_does_not_fit_changes_nothing_and_one_not_asked_for_is_named(saved):
    def work():
        job = job_of(2)
        before = job.state()
        absent = error_of(job.actor.load_unified, saved[0], parts=job.parts | {"reward": job.ema})
        misfit = error_of(job.actor.load_unified, saved[0], parts=job.parts | {"ema": models.Odd(54)})
        assert_same_state(job.state(), before)
        with logged() as said:
            job.actor.load_unified(saved[0], parts={"ema": job.ema, "reward": Average()}, strict=False)
        return absent, misfit, said, job.critic.global_steps

    absent, misfit, said, critic_steps = run_ranks(1, work)[0]
    assert absent[0] is MismatchError and "'reward'" in absent[1] and "'average', 'critic', 'ema'" in absent[1]
    assert issubclass(misfit[0], MismatchError) and "part 'ema'" in misfit[1]
    assert "'reward'" in said[0] and "'average', 'critic'" in said[1] and critic_steps == 0


def test_damage_in_one_part_takes_all_back_or_stops_all(tmp_path):
    def work():
        job = job_of(1, (2, 2))
        states = {}
        for _ in range(2):
            step = job.advance()
            states[step] = job.state()
            job.save(tmp_path)
        path = data_file(tmp_path / "global_step2", 0)
        size = int.from_bytes((content := path.read_bytes())[:8], "little")
        entry = next(e for name, e in json.loads(content[8:][:size]).items() if name.startswith("part-3/weight/up.w"))
        flip(path, 8 + size + entry["data_offsets"][0])
        other = job_of(2, (2, 2))
        assert error_of(other.load, tmp_path, tag="global_step2")[0] is CorruptCheckpointError
        assert [error_of(e.save_unified, tmp_path / "no")[0] for e in (other.actor, other.critic)] == [
            JobStateError
        ] * 2
        other.load(tmp_path)
        assert_same_state(other.state(), states[1])
        other.advance()

    run_ranks(1, work)


@pytest.mark.parametrize("name", ["../up", "a/b", "/etc", "*", "报酬 模型", "model_1", "x" * 300, "[b]"])
def test_names_are_text(tmp_path, name):
    def pair(seed):
        model = models.build(lambda: torch.nn.Linear(3, 2), seed)
        optimizer = torch.optim.AdamW(model.parameters())
        model(torch.randn(3)).sum().backward()
        optimizer.step()
        return model, optimizer

    first, second, folder = pair(1), pair(2), tmp_path / "a" / "b"
    unified_ckpt.save(folder, *pair(3), parts={name: first}, gather_optimizer=True)
    unified_ckpt.load(folder, *pair(4), parts={name: second})
    assert_same_state(torch_state(*second), torch_state(*first))
    assert list(unified_ckpt.open(folder).parts) == [name]
    assert len(files_under(tmp_path)) == 4 and len(list(folder.glob("optimizer*.pt"))) == 2


@pytest.mark.parametrize("parts, cause", [([1], "dict"), ({1: Average()}, "text"), ({"a": 3}, "'a' is a int")])
def test_bad_parts_are_named(tmp_path, parts, cause):
    kind, message = error_of(unified_ckpt.save, tmp_path, torch.nn.Linear(1, 1), parts=parts)
    assert kind is OptionError and cause in message and not files_under(tmp_path)


def test_ranks_that_give_other_parts_get_one_error(tmp_path):
    def work():
        parts = {"ema": Average()} if dist.get_rank() else {}
        return error_of(unified_ckpt.save, tmp_path, models.build(models.Odd, 1), parts=parts)

    first, second = run_ranks(2, work)
    assert first == second and first[0] is OptionError and "rank 1 has ['ema']" in first[1]


def test_without_parts_the_format_stays_version_one(saved, tmp_path):
    unified_ckpt.save(tmp_path, torch.nn.Linear(1, 1), parts={})
    versions = [
        json.loads((folder / MANIFEST).read_text())["version"] for folder in (tmp_path, saved[0] / "global_step3")
    ]
    assert versions == [1, 2]


def test_an_average_of_fsdp2_shards_and_a_module_from_zero_init_reshard(tmp_path):
    def work(seed):
        model, optimizer = wrapped("fsdp2", seed)
        average = Average()
        average.update([param.detach().clone() for param in model.parameters()])
        with deepspeed.zero.Init(config_dict_or_path=Layout(dist.get_world_size(), 3).ds_config()):
            teacher = models.build(models.Odd, seed)
        parts = {"average": average, "teacher": teacher}
        if seed == 1:
            train_plain(model, optimizer, range(2))
            unified_ckpt.save(tmp_path, model, optimizer, parts=parts)
        else:
            unified_ckpt.load(tmp_path, model, optimizer, parts=parts)
        assert all(isinstance(shard, DTensor) for shard in average.shadow)
        with deepspeed.zero.GatheredParameters(list(teacher.parameters())):
            return [shard.full_tensor() for shard in average.shadow] + [
                p.detach().clone() for p in teacher.parameters()
            ]

    for saved, loaded in zip(run_ranks(2, work, 1)[0], run_ranks(3, work, 2)[0], strict=True):
        assert saved.numel() and torch.equal(saved, loaded)


@pytest.mark.parametrize("uneven", [False, True])
def test_an_object_that_differs_by_rank_returns_to_each_and_is_refused_on_another_count(tmp_path, uneven):
    def own():
        return torch.full([2 + uneven * dist.get_rank()], float(dist.get_rank()))

    def load(**options):
        unified_ckpt.load(tmp_path, models.build(models.Odd, 2), parts={"buffer": (buffer := Average())}, **options)
        return buffer.shadow[0].tolist()

    def work():
        (buffer := Average()).update([own()])
        unified_ckpt.save(tmp_path, models.build(models.Odd, 1), parts={"buffer": buffer})
        assert load() == buffer.shadow[0].tolist()

    run_ranks(2, work)
    ((kind, message), first) = run_ranks(1, lambda: (error_of(load), load(rank_state="first")))[0]
    assert kind is MismatchError and "rank_state" in message and first == [0, 0]


def test_an_engine_without_an_optimizer_is_a_part(tmp_path):
    def work(seed):
        actor = make_engine(Layout(dist.get_world_size(), 3), seed=seed)
        config = Layout(dist.get_world_size(), 3).ds_config()
        reference = deepspeed.initialize(model=models.build(models.Odd, seed + 7), config=config)[0]
        (actor.save_unified if seed == 1 else actor.load_unified)(tmp_path, parts={"reference": reference})
        with torch.no_grad():
            return reference(**models.batch(0))["loss"].item()

    assert run_ranks(2, work, 1)[0] == run_ranks(1, work, 2)[0]


class KeepsAnAverage(TrainerCallback):
    def __init__(self, trainer, late):
        self.trainer, self.ema = trainer, copy.deepcopy(trainer.model).requires_grad_(False)
        if not late:
            trainer.register_for_checkpointing(ema=self.ema)
        trainer.add_callback(self)
        trainer.ema = self.ema

    def on_train_begin(self, *_, **__):
        self.trainer.register_for_checkpointing(ema=self.ema)

    def on_step_end(self, *_, **__):
        for mean, param in zip(self.ema.parameters(), self.trainer.model.parameters()):
            mean.lerp_(param.detach(), 0.1)


@pytest.mark.parametrize("late", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["early", "in a callback"])
def test_trainer_saves_and_resumes_what_is_registered(tmp_path, late):
    settings = {"max_steps": 5, "before": lambda t: KeepsAnAverage(t, late), "after": lambda t: t.ema.state_dict()}
    unbroken = run_trainer(2, tmp_path / "run", "zero2", **settings)
    resumed = resumed_copy(tmp_path, 3, 1, "plain", **settings)
    torch.testing.assert_close(resumed.extra, unbroken.extra, atol=1e-5, rtol=0)
