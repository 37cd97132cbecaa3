"""What every kind of job shares. A backend says where its tensors live, and the rest is worked out here."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist

from unified_ckpt.adapters import optimizer_kinds as kinds
from unified_ckpt.adapters import rng, schedule
from unified_ckpt.adapters.model_record import check_whole, record_of
from unified_ckpt.adapters.optimizer_capture import capture_optimizer, cut_name, names_of
from unified_ckpt.adapters.optimizer_restore import OptimizerRestore
from unified_ckpt.adapters.sharding import Cut, FlatParameter, Run, local
from unified_ckpt.conventions import sections
from unified_ckpt.conventions.optimizers import is_opaque
from unified_ckpt.conventions.wrappers import plain_name
from unified_ckpt.errors import UnsupportedError, log, some
from unified_ckpt.fragment import WEIGHT, Capture, Catalog, Fragment, Key, OptimizerInfo, Role, TensorInfo
from unified_ckpt.source import Match, advise

__all__ = ["Job", "check_whole"]


class Job(ABC):
    """An `Adapter`. Make one for each operation: it caches what it finds."""

    def __init__(self, module: torch.nn.Module, scheduler: Any) -> None:
        self.module = module
        self.scheduler = _without_accelerate(scheduler)

    @abstractmethod
    def layout(self) -> dict[str, str]: ...

    @abstractmethod
    def process_groups(self) -> list[dist.ProcessGroup]: ...

    @abstractmethod
    def param_groups(self) -> list[dict[str, Any]] | None:
        """None if the job has no optimizer."""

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
        record.half_loaded = None

    def hold_steps(self, wait: Callable[[], object]) -> list[Any]:
        def hook(*_: Any) -> None:
            wait()

        optimizers = {id(flat_param.optimizer): flat_param.optimizer for flat_param in self.flat_params}
        return [optimizer.register_step_pre_hook(hook) for optimizer in optimizers.values()]

    def steps_alone_change_state(self) -> bool:
        # Others may not: Muon can update in the backward pass, and schedule-free optimizers do in `eval()`.
        known = all(
            type(flat_param.optimizer).__module__.startswith(("torch.optim.", "deepspeed.ops."))
            for flat_param in self.flat_params
        )
        # A step that is replayed from a CUDA graph runs no hook, so nothing could make it wait.
        graphed = any(
            group.get("capturable") for flat_param in self.flat_params for group in flat_param.optimizer.param_groups
        )
        return known and not graphed and all(type(flat_param) is FlatParameter for flat_param in self.flat_params)

    def check_between_steps(self) -> None:
        check_whole(self.module)

    def begin_save(self) -> None:  # noqa: B027
        """As `Adapter.begin_save`."""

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
        """Parameters and persistent buffers, under every name that they have."""
        found: list[tuple[str, torch.Tensor]] = list(self.module.named_parameters(remove_duplicate=False))
        for prefix, module in self.module.named_modules(remove_duplicate=False):
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
                if name not in module._non_persistent_buffers_set:
                    found.append((f"{prefix}.{name}" if prefix else name, buffer))
        return [(self.whole_name(plain_name(name)), tensor) for name, tensor in found]

    @cached_property
    def cuts(self) -> dict[int, Cut]:
        cuts: dict[int, Cut] = {}
        for name, tensor in self.named:
            if id(tensor) not in cuts:
                cuts[id(tensor)] = self.cut(name, tensor)
        return cuts

    @cached_property
    def flat_params(self) -> list[FlatParameter]:
        flat_params = self.find_flat_params()
        for optimizer in {id(flat_param.optimizer): flat_param.optimizer for flat_param in flat_params}.values():
            kinds.refuse_wrapper(optimizer)
        return flat_params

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
        """What `exclude_frozen_parameters` leaves out."""
        frozen = [name for name, info in self.describe().weights().items() if info.role == "frozen"]
        # GPTQ and AWQ layers keep their packed weights, and the scales of those, as buffers.
        quantized = [module for module in self.module.modules() if "qweight" in module._buffers]
        packed = [buffer for module in quantized for buffer in module.buffers(recurse=False) if id(buffer) in self.cuts]
        return frozen + [name for buffer in packed for name in self.cuts[id(buffer)].names]

    def capture(self, *, optimizer: bool = True, omit: Collection[str] = ()) -> Capture:
        check_whole(self.module)
        for device in self.accelerators():
            torch.accelerator.synchronize(device)  # offloaded copies may be in flight
        catalog = self.describe()
        catalog.omitted = {name for name in omit if catalog.tensors.pop(Key(name), None)}
        capture = Capture(catalog, list(self.weight_fragments(catalog.weights())))
        capture.plan_cache = record_of(self.module).plan_cache
        capture.states = {sections.EXTRA + name: module.get_extra_state() for name, module in self.with_extra_state()}
        capture.states |= self.small_state() | rng.capture(self.device, self.accelerators()[1:])
        if optimizer and self.param_groups() is not None:
            capture_optimizer(self.flat_params, self.cuts, capture)
            self._report_trained_padding()
        if optimizer and self.scheduler is not None:
            examples = self.group_examples()
            # Ranks that hold other layers or experts than the first have other groups too.
            apart = "model_parallel" in catalog.layout and dist.get_rank() > 0
            section = schedule.section_of(examples) if apart else sections.SCHEDULER
            capture.states[section] = schedule.capture(self.scheduler, examples)
        return capture

    def _report_trained_padding(self) -> None:
        trained = [
            run.cut.names[0]
            for flat_param in self.flat_params
            for run in flat_param.runs
            if run.cut.padded
            and "exp_avg" in flat_param.state
            and any(map(torch.any, run.padding(flat_param.state["exp_avg"])))
        ]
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
        for flat_param in self.flat_params:
            kind = kinds.kind_of(flat_param.optimizer)
            sharded = type(flat_param.master.data) is not torch.Tensor
            if kind.startswith("torchao.") or (is_opaque(kind) and sharded):
                raise UnsupportedError(f"{kind} keeps state in tensor subclasses that cannot be stored.")
            if gathered and is_opaque(kind) and [cut_name(flat_param)] != names_of(flat_param, self.cuts):
                raise UnsupportedError(f"{kind} keeps state for each shard, so gather_optimizer has no whole to write.")

    def plan_restore(self, match: Match) -> JobRestore:
        return JobRestore(self, match)

    def weight_fragments(self, names: Collection[str]) -> Iterator[Fragment]:
        for run, tensor in self._weight_runs(names):
            yield from (f for f in run.fragments(tensor, WEIGHT, with_working=True) if f.key.name in names)

    def _weight_runs(self, names: Collection[str]) -> Iterator[tuple[Run, torch.Tensor]]:
        done: set[int] = set()
        for flat_param in self.flat_params:
            if flat_param.master is not flat_param.params[0]:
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

    def with_extra_state(self) -> Iterator[tuple[str, torch.nn.Module]]:
        for name, module in self.module.named_modules():
            if type(module).get_extra_state is not torch.nn.Module.get_extra_state:
                yield self.whole_name(plain_name(name)), module

    def padded_shapes(self) -> dict[str, tuple[int, ...]]:
        return {part.name: part.shape for cut in self.cuts.values() if cut.padded for part in cut.blocks}

    def group_names(self) -> list[list[str]]:
        groups: dict[int, list[str]] = {}
        for flat_param in self.flat_params:
            groups.setdefault(id(flat_param.group), []).extend(names_of(flat_param, self.cuts))
        return list(groups.values())

    def group_examples(self) -> list[str | None]:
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


def _check_storable(name: str, tensor: torch.Tensor) -> None:
    data = local(tensor)
    quantized = any(getattr(tensor, mark, None) is not None for mark in ("quant_state", "SCB", "ds_quant_scale"))
    if quantized or type(data) is not torch.Tensor or data.layout != torch.strided or data.is_meta:
        what = "quantized" if quantized else f"a {data.layout} {type(data).__name__} on {data.device}"
        raise UnsupportedError(f"Cannot store {name}: it is {what}. If it is frozen, pass exclude_frozen_parameters.")


class JobRestore:
    """A `Restore`."""

    def __init__(self, job: Job, match: Match) -> None:
        self.job, self.match = job, match
        request, states = match.request, match.states
        self.problems: list[str] = []
        misfits = [
            f"{name or 'the model'}: its extra state is not in the checkpoint"
            for name, _ in job.with_extra_state()
            if sections.EXTRA + name not in states
        ]
        self._saved = OptimizerInfo(**states[sections.OPTIMIZER]) if sections.OPTIMIZER in states else None
        self._optimizer = None
        if request.optimizer and job.param_groups() is not None:
            if self._saved is None:
                advice = advise(request.spelling.without_optimizer, "To start the optimizer afresh, {}.")
                self.problems.append(f"It holds no optimizer state.{advice}")
            else:
                self._optimizer = OptimizerRestore(job.flat_params, job.cuts, self._saved, match)
                self.problems += self._optimizer.problems
                misfits += self._optimizer.misfits
        # A fresh optimizer may as well have a fresh schedule, where none was saved.
        self._schedule = (
            request.scheduler and job.scheduler is not None and (request.optimizer or sections.SCHEDULER in states)
        )
        if self._schedule and (misfit := schedule.misfit(job.scheduler, states.get(sections.SCHEDULER))):
            misfits.append(misfit)
            self._schedule = False
        self.problems += misfits if request.strict else []
        self.warnings = [] if request.strict else misfits

    def begin(self) -> list[Fragment]:
        job, names = self.job, self.match.names
        job.begin_load()
        fragments = [replace(f, key=Key(names[f.key.name])) for f in job.weight_fragments(names)]
        job.mark_half_loaded()
        job.zero_padding(names)
        return fragments + (self._optimizer.begin() if self._optimizer else [])

    def finish(self) -> None:
        job, match = self.job, self.match
        if self._optimizer:
            self._optimizer.finish()
        job.finish_load(match)
        for name, module in job.with_extra_state():
            if sections.EXTRA + name in match.states:
                module.set_extra_state(match.states[sections.EXTRA + name])
        if self._schedule:
            examples = [name and match.names.get(name) for name in job.group_examples()]
            group_of = self._saved.group_of() if self._saved else {}
            schedule.restore(job.scheduler, match.states, examples, group_of)
        if match.request.rng:
            job.restore_rng(match)
