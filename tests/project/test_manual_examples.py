"""Every block of the manual is run, as it is written, by a test here, or is listed in `NOT_RUN` with the reason.
The tutorial's are run in order by test_manual_tutorial.py.

A test takes a block by its page and a piece of its text, and gives it the names that a reader would already have.
"""

import os
import shutil
import types
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

import unified_ckpt
from tests.support import models
from tests.support.engines import Layout, make_engine, train
from tests.support.imported import BLOOM, assert_holds, expected
from tests.support.lossy import assert_rounded
from tests.support.manual import NOT_RUN, blocks
from tests.support.oracle import assert_same_state, engine_state, torch_state
from tests.support.plain import train_plain, wrapped
from tests.support.ranks import run_ranks
from tests.support.stock import command, opened_state
from tests.support.trainers import Samples, arguments, run_trainer, saved_state, trainer_state
from tests.support.writers import EMBEDDING, SLOTS, random_model
from unified_ckpt.importers import FORMATS

TAKEN = []
BUCKET = "s3://bucket"
ON_CPU = partial(transformers.TrainingArguments, use_cpu=True, report_to=[])


def block(page, piece):
    (found,) = [block for block in blocks() if block.page == page and piece in block.text]
    return found


def runs(page, piece):
    """Gives the test that block, as `example`."""
    TAKEN.append((page, piece))
    return pytest.mark.parametrize("example", [(page, piece)], indirect=True, ids=[page])


@pytest.fixture
def example(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return block(*request.param)


def test_no_block_is_left_out():
    others = [found for found in blocks() if found.page != "tutorial"]
    assert sorted(block(*key) for key in [*TAKEN, *NOT_RUN]) == sorted(others)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    return folder, run_trainer(2, folder, "zero2", stop=3, unified_checkpoint=False).states[3]


@pytest.fixture
def saved(trained, tmp_path):
    """The state of `runs/a`, which the stock Trainer left after 3 steps under ZeRO-2 on 2 ranks."""
    shutil.copytree(trained[0], tmp_path / "runs/a")
    return trained[1]


def trainer_names(last_step):
    """For one process with no group. The Trainer keeps the state that it started from, and stops early."""
    torch.distributed.destroy_process_group()
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        del os.environ[name]
    started = {}

    class Trainer(transformers.Trainer):
        def training_step(self, *args):
            started.update(started or trainer_state(self))
            self.control.should_save = self.control.should_training_stop = self.state.global_step + 1 == last_step
            return super().training_step(*args)

    return {"Trainer": Trainer, "TrainingArguments": ON_CPU, "data": Samples(), "started": started}


def assert_exported(file, state):
    exported = torch.load(file, weights_only=True)["state"]
    found = {f"{slot}/{name}": value for name, slots in exported.items() for slot, value in slots.items()}
    assert_same_state(found, state, skip=["weight/", "live/"])


def assert_model(folder, state):
    for name, param in transformers.AutoModelForCausalLM.from_pretrained(folder).named_parameters():
        assert torch.equal(param, state[f"weight/{name}"].to(param.dtype)), name


def on_an_engine(example, prepare=None, **names):
    """The state of a trained engine on 2 ranks, which the block must end with. `prepare` gets the engine first."""

    def work():
        engine = make_engine(Layout(2, 2))
        train(engine, range(2))
        before = engine_state(engine)
        if prepare:
            prepare(engine)
        example.run(engine=engine, unified_ckpt=unified_ckpt, options={}, **names)
        return before, engine_state(engine)

    before, after = run_ranks(2, work)[0]
    assert_same_state(after, before)
    return before


@runs("README", "Trainer(model")
def test_the_first_way_in(example, saved):
    def work():
        return example.run(model=models.build(models.llama, 2), **trainer_names(4))["started"]

    assert_same_state(run_ranks(1, work)[0], saved)
    assert (unified_ckpt.open("runs/a").format, unified_ckpt.open("runs/a").step) == ("unified", 4)


@runs("README", "save_unified")
def test_the_second_way_in(example):
    state = on_an_engine(example)
    assert_same_state(opened_state("checkpoints"), state, skip=["live/"])
    assert_exported("optimizer.pt", state)


@runs("README", "unified-ckpt inspect")
def test_the_third_way_in(example, saved):
    example.run()
    assert_exported("optimizer.pt", saved)
    assert_model("model", saved)


@runs("engine", "save_unified")
def test_the_engines_methods(example):
    state = on_an_engine(example)
    assert_same_state(opened_state("checkpoints"), state, skip=["live/"])


def save_and_train_on(engine):
    engine.save_unified("checkpoints")
    train(engine, [2])


@runs("killed-jobs", "load_unified")
def test_resuming_after_a_kill(example):
    def prepare(engine):
        assert example.run(engine=engine, unified_ckpt=unified_ckpt)["client_state"] == {}
        save_and_train_on(engine)

    on_an_engine(example, prepare)


@runs("killed-jobs", "unified-ckpt clean")
def test_cleaning_a_run(example):
    for name in ("whole", "unfinished"):
        unified_ckpt.save(f"runs/a/{name}", nn.Linear(2, 2))
    Path("runs/a/unfinished/unified_manifest.json").unlink()
    example.run()
    assert os.listdir("runs/a") == ["whole"]
    unified_ckpt.open("runs/a").verify()


@runs("change-a-run", "optimizer_settings")
def test_loads_that_change_a_run(example):
    on_an_engine(example, save_and_train_on)


@runs("retention", "keep_last")
def test_a_pinned_save_is_not_counted(example):
    on_an_engine(example, lambda engine: [engine.save_unified("checkpoints", tag=tag) for tag in ("first", "second")])
    kept = {path.parent.name for path in Path("checkpoints").glob("*/unified_manifest.json")}
    assert kept == {"end-of-warmup", "second", "global_step2"}


@runs("several-models", "save_unified")
def test_saving_parts(example):
    def work():
        actor, critic = (make_engine(Layout(1, 2), seed=seed) for seed in (0, 1))
        train(critic, range(2))
        example.run(unified_ckpt=unified_ckpt, engine=actor, critic_engine=critic, ema_model=nn.Linear(2, 2))
        return engine_state(critic)

    state, parts = run_ranks(1, work)[0], unified_ckpt.open("checkpoints").parts
    assert parts.keys() == {"critic", "ema"} and parts["critic"].step == 2
    assert all(torch.equal(parts["critic"].weights[key[7:]], state[key]) for key in state if key.startswith("weight/"))


@runs("several-models", "register_for_checkpointing")
def test_registering_a_part_with_trainer(example):
    def trainer_for(steps):
        args = arguments("runs/a", "plain", max_steps=steps)
        return transformers.Trainer(models.build(models.llama, steps), args, train_dataset=Samples())

    def work():
        unified_ckpt.enable()
        first, saved_ema, ema = trainer_for(1), nn.Linear(2, 2), nn.Linear(2, 2)
        first.register_for_checkpointing(ema=saved_ema)
        first.train()
        example.run(trainer=trainer_for(2), ema_model=ema)
        assert torch.equal(ema.weight, saved_ema.weight)

    run_ranks(1, work)


@runs("several-models", "--part")
def test_getting_one_model_out(example):
    critic = nn.Linear(3, 1)
    optimizer = torch.optim.AdamW(critic.parameters())
    critic(torch.ones(3)).backward()
    optimizer.step()
    unified_ckpt.save("checkpoints", nn.Linear(2, 2), parts={"critic": (critic, optimizer)})
    example.run()
    exported = torch.load("critic.pt", weights_only=True)["state"]
    assert torch.equal(exported["weight"]["exp_avg"], optimizer.state[critic.weight]["exp_avg"])
    assert torch.equal(unified_ckpt.open("critic-alone").weights["weight"], critic.weight)


@runs("reshard", "--ranks")
def test_asking_about_another_rank_count(example, saved):
    assert "resumes    yes, on 5 rank(s)" in command(*example.text.split()[1:])


@runs("optimizer-file", "unified-ckpt export")
def test_exporting_the_optimizer_file(example, saved):
    example.run()
    assert_exported("optimizer.pt", saved)


@runs("background-saves", "async_save")
def test_a_background_save(example):
    state = on_an_engine(example)
    assert_same_state(opened_state("checkpoints"), state, skip=["live/"])


@runs("smaller-checkpoints", "save_unified")
def test_a_smaller_save(example):
    state = on_an_engine(example, TrainingArguments=ON_CPU)
    assert_rounded(opened_state("checkpoints"), state, "int8")


@runs("smaller-checkpoints", "unified-ckpt convert")
def test_shrinking_a_checkpoint(example, saved):
    example.run()
    assert_rounded(opened_state("small"), saved, "int4")


@runs("pytorch", "unified_ckpt.save")
def test_plain_pytorch(example):
    def work():
        model, optimizer = wrapped("ddp", 1)
        train_plain(model, optimizer, range(2))
        more = {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 5), "scaler": torch.amp.GradScaler("cpu")}
        names = example.run(unified_ckpt=unified_ckpt, model=model, optimizer=optimizer, options={}, **more)
        assert names["path"].endswith("runs/step-100") and names["client_state"] == {"epoch": 3}
        return torch_state(model, optimizer)

    state = run_ranks(2, work)[0]
    assert_same_state(opened_state("runs"), state, skip=["live/"])


@runs("optimizer-file", "torch.load")
def test_reading_the_optimizer_file(example, saved):
    command("export", "runs/a", "--optimizer", "optimizer.pt")
    read = example.run(torch=torch)["saved"]
    assert read["state"]["model.norm.weight"].keys() == {"step", "exp_avg", "exp_avg_sq"}
    assert read["param_groups"][0].keys() >= {"lr", "betas", "params", "param_names"}


@runs("optimizer-file", "unified_ckpt.open")
def test_opening_a_checkpoint(example, saved):
    checkpoint = example.run(unified_ckpt=unified_ckpt)["checkpoint"]
    assert (checkpoint.step, checkpoint.world_size) == (3, 2)
    assert torch.equal(checkpoint.weights["lm_head.weight"], saved["weight/lm_head.weight"])


@runs("existing-checkpoints", "load_checkpoint")
def test_a_stock_checkpoint_loads_in_every_way(example, saved):
    def work():
        engine, (model, optimizer) = make_engine(Layout(1, 1), models.llama), wrapped("ddp", 2)
        args = arguments("runs/a", "zero3", max_steps=4, save_strategy="no")
        trainer = transformers.Trainer(models.build(models.llama, 3), args, train_dataset=Samples())
        example.run(unified_ckpt=unified_ckpt, engine=engine, model=model, optimizer=optimizer, trainer=trainer)
        assert trainer.state.log_history[:3] == saved_state(Path("runs/a/checkpoint-3"))["log_history"]
        return engine_state(engine), torch_state(model, optimizer)

    for state in run_ranks(1, work)[0]:
        assert_same_state(state, saved)


@runs("parallelism", "declare_splits")
def test_declared_padding_is_not_stored(example):
    layers = {"word_embeddings": nn.Embedding(50304, 1), "qkv": nn.Linear(1, 6144), "dense": nn.Linear(2, 2)}
    model = nn.Sequential(nn.ModuleDict(layers))
    example.run(model=model)
    unified_ckpt.save("saved", model)
    stored = unified_ckpt.open("saved").weights["0.word_embeddings.weight"]
    assert torch.equal(stored, layers["word_embeddings"].weight[:50257])


@runs("megatron-and-internlm", "--fact")
def test_facts_for_layer_files_alone(example):
    shutil.copytree(BLOOM / "global_step3", "bloomz-mt", ignore=shutil.ignore_patterns("*mp_rank*"))
    example.run({"250680": 53, "112": 4})
    masters = expected(BLOOM)["master"]
    assert_model("hf", {f"weight/{name}": master for name, master in masters.items()})
    embedding = unified_ckpt.open("run").weights[EMBEDDING][:53]
    assert torch.equal(embedding, masters["transformer.word_embeddings.weight"].bfloat16().float())


@runs("megatron-and-internlm", "Trainer(model")
def test_going_on_in_trainer(example):
    command("convert", BLOOM, "converted", "--names", "transformers")

    def work():
        names = trainer_names(4) | {"torch": torch, "AutoModelForCausalLM": transformers.AutoModelForCausalLM}
        return example.run(**names)["started"]

    started = run_ranks(1, work)[0]
    for name, moment in expected(BLOOM)["exp_avg"].items():
        assert torch.equal(started[f"exp_avg/{name}"], moment)
    assert saved_state(Path("out/checkpoint-4"))["max_steps"] == 120_000


@pytest.mark.slow
@runs("command-line", "unified-ckpt diff")
def test_the_commands(example, saved, s3_url):
    shutil.copytree("runs/a", "runs/b")
    example.run({"checkpoint-500": "checkpoint-3", BUCKET: s3_url})
    assert_exported("optimizer.pt", saved)
    assert_model("final", saved)
    for copy in (f"{s3_url}/a/step-500", "runs/u"):
        assert_same_state(opened_state(copy), saved, skip=["live/"])


@pytest.mark.slow
@runs("storage", "remote_dir")
def test_disks_and_buckets(example, s3_url, tmp_path):
    state = on_an_engine(example, swaps={"/scratch": tmp_path, BUCKET: s3_url}, TrainingArguments=ON_CPU)
    for place in (tmp_path, s3_url):
        assert_same_state(opened_state(f"{place}/run"), state, skip=["live/"])


@runs("peer-copies", "peer_copies=1")
def test_peer_copies(example, tmp_path):
    state = on_an_engine(example, swaps={"/dev/shm": tmp_path})
    assert_same_state(opened_state(tmp_path / "run"), state, skip=["live/"])


@runs("fast-recovery", "local_dir")
def test_a_fast_folder(example, tmp_path):
    run_ranks(1, lambda: bool(example.run({"/dev/shm": tmp_path}, model=models.llama(), **trainer_names(2))))
    assert unified_ckpt.open("runs/a").step == 2 and os.listdir(tmp_path / "run") == []


@runs("fast-recovery", "load_unified")
def test_several_places(example, tmp_path):
    on_an_engine(example, swaps={"/dev/shm": tmp_path})
    assert unified_ckpt.open("run").step == unified_ckpt.open("checkpoints").step == 2


@runs("writing-an-importer", "def recognises")
def test_the_importer_reads_its_programs_files(example, tmp_path, monkeypatch):
    monkeypatch.setitem(FORMATS, "example", types.SimpleNamespace(**example.run()))
    shapes = {"norm.weight": (4,), "qkv.weight": (12, 4), "out.weight": (4, 4), "out.bias": (4,)}
    model = random_model({f"layers.0.{name}": shape for name, shape in shapes.items()})

    def share(slot, name, rank):
        whole = model[slot][name]
        if "qkv" in name:
            return whole.view(3, 2, 2, 4)[:, rank].flatten(0, 1)
        return whole.chunk(2, 1)[rank] if whole.ndim == 2 else whole

    (folder := tmp_path / "run").mkdir()
    for rank in range(2):
        names = list(model["master"])[: 4 - rank]
        state = {name: {slot: share(slot, name, rank) for slot in SLOTS[1:]} | {"step": 9} for name in names}
        weights, groups = {name: share("master", name, rank) for name in names}, [{"lr": 0.1, "params": names}]
        torch.save({"step": 9, "weights": weights, "state": state, "groups": groups}, folder / f"shard{rank}of2.pt")
    command("convert", folder, tmp_path / "converted")
    command("export", folder, "--optimizer", tmp_path / "optimizer.pt")
    assert assert_holds(tmp_path / "converted", model, 9).step == 9
