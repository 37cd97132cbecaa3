"""What `client_state` and other small state may hold, and in what form it returns."""

import argparse
import collections
import dataclasses
import datetime
import enum
import json
import pathlib
import types

import numpy as np
import pytest
import torch

import unified_ckpt
from tests.support.ranks import error_of, logged
from unified_ckpt.format import small_state


class Stage(enum.Enum):
    FIT = "fit"


class Level(enum.IntEnum):
    HIGH = 3


@dataclasses.dataclass(frozen=True)
class Settings:
    data: pathlib.Path
    stage: Stage
    sizes: tuple = (1, 2)


class AttributeDict(dict):
    """Lightning keeps its hyperparameters in such a class."""


Point = collections.namedtuple("Point", "x y")


def round_trip(folder, client_state):
    model = torch.nn.Linear(2, 2)
    with logged() as warnings:
        unified_ckpt.save(folder, model, client_state=client_state)
    return unified_ckpt.load(folder, model)[1], warnings


def format_version(folder):
    (manifest,) = [path for path in folder.glob("*.json") if "version" in json.loads(path.read_text())]
    return json.loads(manifest.read_text())["version"]


def test_paths_sizes_and_numpy_values_return_as_they_were(tmp_path):
    state = {
        "path": pathlib.Path("data/é [1]"),
        "pure": [pathlib.PurePosixPath("/a"), pathlib.PureWindowsPath("C:/b")],
        pathlib.Path("key"): argparse.Namespace(out=pathlib.Path("/out"), size=torch.Size([2, 3])),
        "numpy": (np.float64(0.1), np.float32(0.1), np.int64(7), np.bool_(True), np.str_("a"), np.arange(3)),
        "counts": collections.Counter("aab"),
        "ordered": collections.OrderedDict(b=1, a={2}),
    }
    got, warnings = round_trip(tmp_path, state)
    assert repr(got) == repr(state) and warnings == []


def test_other_classes_return_as_plain_data_with_one_line_in_the_log(tmp_path):
    state = {
        "hyper_parameters": AttributeDict(settings=Settings(pathlib.Path("d"), Stage.FIT), level=Level.HIGH),
        Stage.FIT: [Point(1, Stage.FIT), types.SimpleNamespace(a=1), collections.deque([1.5])],
        "seen": collections.defaultdict(list, a=[1]),
        "torch": torch.__version__,
    }
    expected = {
        "hyper_parameters": {"settings": {"data": pathlib.Path("d"), "stage": "fit", "sizes": (1, 2)}, "level": 3},
        "fit": [(1, "fit"), {"a": 1}, [1.5]],
        "seen": {"a": [1]},
        "torch": str(torch.__version__),
    }
    got, (warning,) = round_trip(tmp_path / "first", state)
    assert repr(got) == repr(expected)
    assert "client_state['hyper_parameters']['settings'] (Settings as dict)" in warning
    assert round_trip(tmp_path / "second", state)[1] == []
    assert isinstance(state["hyper_parameters"]["settings"], Settings)


def test_only_a_checkpoint_with_a_path_needs_format_2(tmp_path):
    round_trip(tmp_path / "plain", {"stage": Stage.FIT, "size": torch.Size([1]), "library": "pathlib"})
    round_trip(tmp_path / "path", {"data": pathlib.Path("d")})
    assert [format_version(tmp_path / name) for name in ("plain", "path")] == [1, 2]


def loop():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (Settings(print, Stage.FIT), "client_state['x']['data']: a builtins.builtin_function_or_method"),
        (argparse.Namespace(f=[object()]), "client_state['x'].f[0]: a builtins.object"),
        ({Settings("d", Stage.FIT): 1}, "client_state['x'] (the key Settings("),
        (np.array([object()]), "client_state['x']: a numpy.ndarray"),
        (loop(), "client_state: it contains itself"),
    ],
)
def test_what_cannot_be_data_is_named(tmp_path, value, words):
    kind, message = error_of(round_trip, tmp_path / "run", {"x": value})
    assert kind is unified_ckpt.UnsupportedError and words in message


def test_an_objects_own_state_is_refused_rather_than_returned_in_another_form(tmp_path):
    class WithStage(torch.nn.Linear):
        def get_extra_state(self):
            return {"stage": Stage.FIT}

    kind, message = error_of(unified_ckpt.save, tmp_path, WithStage(2, 2))
    assert kind is unified_ckpt.UnsupportedError and "['stage']" in message


def test_whatever_is_stored_without_a_trial_load_loads():
    tensors = [torch.ones(2, 3, dtype=dtype)[:, 1] for dtype in small_state._COMMON_DTYPES]
    scalars = [-(2**128) + 1, 2**128 - 1, 0, float("inf"), True, None, "", "\0\n" * 300]
    value = {
        "tensors": [*tensors, torch.ones(1, requires_grad=True)],
        (1, ("a",)): scalars,
        None: [(), {}, [scalars] * 300],
    }
    assert small_state._surely_loads(value)
    loaded = small_state.decode(small_state.encode(value, "value"), "value")
    torch.testing.assert_close(loaded.pop("tensors"), value.pop("tensors"), rtol=0, atol=0)
    assert loaded == value


@pytest.mark.parametrize(
    "value",
    [
        collections.deque([1.5, [2]], maxlen=3),
        collections.defaultdict(int, a=1),
        collections.defaultdict(list, a=[collections.deque()]),
        [datetime.datetime(2026, 1, 2, 3, tzinfo=datetime.timezone.utc), datetime.date.min, datetime.timedelta(1)],
    ],
    ids=repr,
)
def test_a_parts_queues_counts_and_dates_return_as_they_were_in_format_2(tmp_path, value):
    class Meter:
        def __init__(self, value=None):
            self.value = value

        def state_dict(self):
            return {"value": self.value}

        def load_state_dict(self, state):
            self.value = state["value"]

    unified_ckpt.save(tmp_path, torch.nn.Linear(2, 2), parts={"meter": Meter(value)})
    unified_ckpt.load(tmp_path, torch.nn.Linear(2, 2), parts={"meter": (meter := Meter())})
    assert repr(meter.value) == repr(value)
    assert "uses_paths" in small_state.encode_sections({"meter": value})
