"""What every kind of job shares. A backend says where its tensors live, and the rest is worked out here."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist

from unified_ckpt.adapters import first_values, modules, regrouping, rng, schedule
from unified_ckpt.adapters.job_restore import JobRestore
from unified_ckpt.adapters.model_record import check_whole, record_of
from unified_ckpt.adapters.optimizers.capture import capture_optimizer, refuse_gather
from unified_ckpt.adapters.optimizers.live import LiveOptimizer
from unified_ckpt.adapters.regrouping import Regrouping, Setup
from unified_ckpt.adapters.sharding import Cut, FlatParameter, Run, local
from unified_ckpt.conventions import sections
from unified_ckpt.conventions.wrappers import plain_name
from unified_ckpt.errors import UnsupportedError, log, some
from unified_ckpt.fragment import WEIGHT, Capture, Catalog, Fragment, Key, Role, TensorInfo
from unified_ckpt.geometry import Shape
from unified_ckpt.source import Match

__all__ = ["Job", "check_whole"]


class Job(ABC):
    """An `Adapter`. Make one for each operation: it caches what it finds."""

    def __init__(self, module: torch.nn.Module, scheduler: Any) -> None:
        self.module = module
        self.scheduler = _without_accelerate(scheduler)
        # The stepped parameters that are not in the model, under the names that they were given.
        self._unnamed: dict[str, torch.Tensor] = {}
        # The modules that will change the shapes of their own tensors in a load, and those shapes.
        self._resizes: list[tuple[torch.nn.Module, dict[str, Shape]]] = []

    @abstractmethod
    def layout(self) -> dict[str, str]: ...

    @abstractmethod
    def process_groups(self) -> list[dist.ProcessGroup]: ...

    @property
    @abstractmethod
    def optimizer(self) -> Any:
        """The optimizer that the user made, without Accelerate's or DeepSpeed's wrapper. None if there is none."""

    @abstractmethod
    def find_flat_params(self) -> list[FlatParameter]: ...

    @abstractmethod
    def small_state(self) -> dict[str, Any]: ...

    @abstractmethod
    def begin_load(self) -> None:
        """Make the tensors ready to be written, and drop gradients."""

    @abstractmethod
    def finish_load(self, match: Match) -> None: ...

    def whole_name(self, name: str) -> str:
        """What the unsharded model calls one of this rank's modules or tensors."""
        return name

    def cut(self, name: str, tensor: torch.Tensor) -> Cut:
        return Cut.whole(name, tensor.shape)

    def resident(self, tensor: torch.Tensor) -> tuple[Run, torch.Tensor]:
        """What this rank holds of a parameter or buffer that has no master."""
        return Run.whole(self.cuts[id(tensor)]), tensor

    @property
    def shards_parameters(self) -> bool:
        """Whether a rank holds only a shard of each parameter between steps, as under ZeRO-3 and FSDP2."""
        return False

    def step(self) -> int | None:
        return None

    def stream(self) -> int:
        """Ranks that work on the same samples must draw the same random numbers, and share a stream."""
        return dist.get_rank() if dist.is_initialized() else 0

    def block_steps(self) -> list[Any]:
        """Hooks that make a step call `check_whole`."""
        return []

    def mark_half_loaded(self) -> None:
        record = record_of(self.module)
        if record.half_loaded is None:
            record.half_loaded = self.block_steps()

    def mark_whole(self) -> None:
        record = record_of(self.module)
        for hook in record.half_loaded or ():
            hook.remove()
        record.half_loaded, record.half_filled, record.optimizer_half_filled = None, set(), False

    def hold_steps(self, wait: Callable[[], object]) -> list[Any]:
        def hook(*_: Any) -> None:
            wait()

        return self.live_optimizer().before_each_step(hook) if self.optimizer is not None else []

    def steps_alone_change_state(self) -> bool:
        return self.optimizer is None or self.live_optimizer().changes_only_in_step()

    def check_between_steps(self) -> None:
        check_whole(self.module)

    def begin_save(self, wait_for_all: Callable[[], None]) -> None:  # noqa: B027
        """Most jobs' stock save has no effects on them."""

    @property
    def device(self) -> torch.device:
        return next((tensor.device for _, tensor in self.named if not tensor.is_cpu), torch.device("cpu"))

    def accelerators(self) -> list[torch.device]:
        """The training device, and then any others that one process spreads its model over."""
        devices = dict.fromkeys([self.device, *(tensor.device for _, tensor in self.named)])
        return [device for device in devices if device.type not in ("cpu", "meta")]

    def restore_rng(self, match: Match) -> None:
        rng.restore(match, self.device, self.accelerators()[1:], self.stream())

    @cached_property
    def named(self) -> list[tuple[str, torch.Tensor]]:
        """Parameters and persistent dense buffers, under every name that they have."""
        found: list[tuple[str, torch.Tensor]] = list(self.module.named_parameters(remove_duplicate=False))
        for prefix, module in self.module.named_modules(remove_duplicate=False):
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
                if name not in module._non_persistent_buffers_set and not modules.is_sparse(buffer):
                    found.append((f"{prefix}.{name}" if prefix else name, buffer))
        return [(self.whole_name(plain_name(name)), tensor) for name, tensor in found]

    @cached_property
    def cuts(self) -> dict[int, Cut]:
        cuts: dict[int, Cut] = {}
        for name, tensor in self.named:
            if torch.nn.parameter.is_lazy(tensor):
                raise UnsupportedError(f"{name} has no shape yet. Run the lazy module once, right after building it.")
            if id(tensor) not in cuts:
                cuts[id(tensor)] = self.cut(name, tensor)
        return cuts

    @cached_property
    def flat_params(self) -> list[FlatParameter]:
        return self.find_flat_params()

    @cached_property
    def module_states(self) -> modules.ModuleStates:
        return modules.ModuleStates(self.module, lambda path: self.whole_name(plain_name(path)))

    def forget_tensors(self) -> None:
        """Call it after changing the model's tensors or the optimizer's groups."""
        for cached in ("named", "cuts", "flat_params"):
            vars(self).pop(cached, None)

    def param_groups(self) -> list[dict[str, Any]] | None:
        """None if the job has no optimizer."""
        return None if self.optimizer is None else self.optimizer.param_groups

    def live_optimizer(self, planned: Regrouping | None = None) -> LiveOptimizer:
        """The optimizer as it is, or as it will be after a planned change of its groups."""
        flat_params = planned.flat_params(self.cut_of) if planned and planned.groups else self.flat_params
        return LiveOptimizer(self.optimizer, flat_params, self.cuts, self._unnamed)

    def cut_of(self, param: torch.Tensor) -> Cut:
        if id(param) not in self.cuts:
            shape = tuple(getattr(param, "ds_shape", param.shape))
            raise UnsupportedError(
                f"The optimizer steps a parameter of shape {shape} that is not in the model, so it has no name to "
                "be saved under. Register it on the model, and build the optimizer after the model is wrapped."
            )
        return self.cuts[id(param)]

    def describe(self) -> Catalog:
        masters = {id(param): flat_param.master.dtype for flat_param in self.flat_params for param in flat_param.params}
        catalog, seen = Catalog(step=self.step(), layout=self.layout()), set()
        for name, tensor in self.named:
            cut = self.cuts[id(tensor)]
            if id(tensor) in seen:
                renamed = zip(self.cut(name, tensor).names, cut.names)
                catalog.aliases |= {alias: first for alias, first in renamed if alias != first}
                continue
            seen.add(id(tensor))
            role: Role = "parameter" if tensor.requires_grad else "frozen"
            role = role if isinstance(tensor, torch.nn.Parameter) else "buffer"
            dtype = masters.get(id(tensor), tensor.dtype)
            for part in cut.blocks:
                training = None if dtype == tensor.dtype else tensor.dtype
                catalog.tensors[Key(part.name)] = TensorInfo(part.shape, dtype, role, training)
        return catalog

    def frozen_names(self) -> list[str]:
        """What `exclude_frozen_parameters` leaves out. That is never a parameter which this run has trained."""
        trained = set(record_of(self.module).ever_trainable)
        for flat_param in self.flat_params:
            if flat_param.state:
                trained.update(name for param in flat_param.params for name in self.cuts[id(param)].names)
        weights = self.describe().weights()
        frozen = [name for name, info in weights.items() if info.role == "frozen" and name not in trained]
        # GPTQ and AWQ layers keep their packed weights, and the scales of those, as buffers.
        quantized = [module for module in self.module.modules() if "qweight" in module._buffers]
        packed = [buffer for module in quantized for buffer in module.buffers(recurse=False) if id(buffer) in self.cuts]
        return frozen + [name for buffer in packed for name in self.cuts[id(buffer)].names]

    def quantized_names(self) -> list[str]:
        """The frozen weights that cannot be stored as they are."""
        return [name for name, tensor in self.named if is_quantized(tensor) and not tensor.requires_grad]

    def capture(self, *, optimizer: bool = True, omit: Collection[str] = ()) -> Capture:
        check_whole(self.module)
        for device in self.accelerators():
            torch.accelerator.synchronize(device)  # offloaded copies may be in flight
        catalog = self.describe()
        catalog.omitted = {name for name in omit if catalog.tensors.pop(Key(name), None)}
        capture = Capture(catalog, list(self.weight_fragments(catalog.weights())))
        record = record_of(self.module)
        first_values.note(record, first_values.unseen(record, catalog), capture.fragments, has_trained=True)
        capture.began_not_finite = {name for name, finite in record.began_finite.items() if not finite}
        capture.plan_cache = record.plan_cache
        capture.states = self.module_states.capture()
        capture.states |= self.small_state() | rng.capture(self.device, self.accelerators()[1:])
        if optimizer and self.optimizer is not None:
            capture_optimizer(self.live_optimizer(), capture)
            capture.states[sections.SETUP] = regrouping.as_section(record_of(self.module), self.note_setup())
            self._report_trained_padding()
        if optimizer and self.scheduler is not None:
            examples = self.group_examples()
            # Ranks that hold other layers or experts than the first have other groups too.
            apart = "model_parallel" in catalog.layout and dist.get_rank() > 0
            section = schedule.section_of(examples) if apart else sections.SCHEDULER
            capture.states |= schedule.capture(self.scheduler, examples, section)
        return capture

    def note_first_values(self) -> None:
        """Call it before the first step."""
        record = record_of(self.module)
        names = first_values.unseen(record, self.describe())
        first_values.note(record, names, self.weight_fragments(names), has_trained=False)

    def _report_trained_padding(self) -> None:
        trained = []
        for flat_param in self.flat_params:
            padded = [run for run in flat_param.runs if run.cut.padded]
            moment: Any = flat_param.state.get("exp_avg") if padded else None
            if flat_param.is_shaped_like("exp_avg", moment):
                trained += [run.cut.names[0] for run in padded if any(map(torch.any, run.padding(moment)))]
        if trained:
            log.warning(
                f"The padding of {some(trained)} gets gradients, so it affects the loss. It is not saved, and a "
                "resume sets it to zero. Mask it in the model, or take `size` and `only_rank` out of its Split."
            )

    def zero_padding(self, names: Collection[str]) -> None:
        for run, tensor in self._weight_runs(names):
            for view in run.padding(tensor, with_working=True):
                view.zero_()

    def check_optimizer(self, gathered: bool) -> None:
        """Refuse now what would otherwise show only once the optimizer has state."""
        if gathered and self.optimizer is not None:
            refuse_gather(self.live_optimizer())

    def note_setup(self) -> Setup:
        """What trains now, which the model's record then remembers."""
        live = self.live_optimizer()
        trainable = {id(tensor): tensor for _, tensor in self.named if tensor.requires_grad}
        setup = Setup(
            groups=[live.names_in(group) for group in self.optimizer.param_groups],
            trainable=[name for key in trainable for name in self.cuts[key].names],
            resting=[name for each in live.flat_params if each.resting for name in live.names_of(each)],
        )
        regrouping.note(record_of(self.module), setup, has_stepped=any(each.state for each in live.flat_params))
        return setup

    def plan_regrouping(self, live: Setup, wanted: Setup) -> Regrouping | None:
        """None if this job cannot take that setup."""
        tensors = [tensor for _, tensor in self.named] + list(self._unnamed.values())
        params = {name: tensor for tensor in tensors for name in self.cuts[id(tensor)].names}
        if not params.keys() >= {*wanted.trainable, *wanted.resting}.union(*wanted.groups):
            return None
        if not self.live_optimizer().can_regroup():
            if not live.has_groups_of(wanted):
                return None
            wanted = Setup(live.groups, wanted.trainable)
        return Regrouping(self.optimizer, live, wanted, params)

    def expect(self, saved: Catalog) -> None:
        stored = saved.weights()
        reshaped = {
            id(tensor): (name, stored[name].shape)
            for name, tensor in self.named
            if name in stored and stored[name].shape != tensor.shape and self.cuts[id(tensor)].is_whole(tensor.shape)
        }
        for module in self.module.modules() if reshaped else ():
            own = {
                key: tensor for key, tensor in (module._parameters | module._buffers).items() if id(tensor) in reshaped
            }
            shapes = {key: reshaped[id(tensor)][1] for key, tensor in own.items()}
            if shapes and modules.would_resize(module, shapes):
                self._resizes.append((module, shapes))
                self.cuts.update({id(tensor): Cut.whole(*reshaped[id(tensor)]) for tensor in own.values()})

    def resize_as_expected(self) -> bool:
        """Let the modules that `expect` found resize their tensors. Returns whether there were any."""
        for module, shapes in self._resizes:
            modules.resize(module, shapes)
            self.forget_tensors()
        return bool(self._resizes)

    def plan_restore(self, match: Match) -> JobRestore:
        return JobRestore(self, match)

    def weight_fragments(self, names: Collection[str]) -> Iterator[Fragment]:
        for run, tensor in self._weight_runs(names):
            yield from (f for f in run.fragments(tensor, WEIGHT, with_working=True) if f.key.name in names)

    def _weight_runs(self, names: Collection[str]) -> Iterator[tuple[Run, torch.Tensor]]:
        done: set[int] = set()
        for flat_param in self.flat_params:
            if flat_param.has_master:
                done.update(map(id, flat_param.params))
                yield from (
                    (run, flat_param.master) for run in flat_param.runs if any(name in names for name in run.cut.names)
                )
        for name, tensor in self.named:
            if id(tensor) not in done and any(part in names for part in self.cuts[id(tensor)].names):
                done.add(id(tensor))
                run, data = self.resident(tensor)
                _check_storable(name, data)
                yield run, data

    def padded_shapes(self) -> dict[str, tuple[int, ...]]:
        return {part.name: part.shape for cut in self.cuts.values() if cut.padded for part in cut.blocks}

    def group_names(self) -> list[list[str]]:
        return list(self.live_optimizer().members.values())

    def group_examples(self) -> list[str | None]:
        """The name of one parameter of each group, or None for an empty group."""
        examples = {
            id(flat_param.group): self.cuts[id(flat_param.params[0])].names[0]
            for flat_param in reversed(self.flat_params)
        }
        return [examples.get(id(group)) for group in self.param_groups() or []]


def _without_accelerate(scheduler: Any) -> Any:
    """Accelerate's wrappers hold no state of their own. Any other wrapper may, so it is asked itself."""
    while type(scheduler).__module__.startswith("accelerate.") and hasattr(scheduler, "scheduler"):
        scheduler = scheduler.scheduler
    return scheduler


def is_quantized(tensor: torch.Tensor) -> bool:
    """By bitsandbytes or DeepSpeed, which keep the scales beside the tensor."""
    return any(getattr(tensor, mark, None) is not None for mark in ("quant_state", "SCB", "ds_quant_scale"))


def _check_storable(name: str, tensor: torch.Tensor) -> None:
    data, quantized = local(tensor), is_quantized(tensor)
    if quantized or type(data) is not torch.Tensor or data.layout != torch.strided or data.is_meta:
        what = "quantized" if quantized else f"a {data.layout} {type(data).__name__} on {data.device}"
        raise UnsupportedError(
            f"Cannot store {name}: it is {what}. A frozen tensor can be left out: Trainer does so for the base of a "
            "PEFT model, and other saves when they are given exclude_frozen_parameters=True. So can a buffer that "
            "the model builds again, if it is registered with persistent=False."
        )
