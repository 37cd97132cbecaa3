"""Small optimizers, each with one of the habits that real libraries have."""

import enum
from collections import deque

import torch


class NovoGrad(torch.optim.Optimizer):
    """Keeps one number for each tensor, and a running total in the group. Under ZeRO both differ by rank."""

    def __init__(self, groups):
        super().__init__(groups, {"lr": 1e-2, "weight_decay": 0.0, "total": 0.0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                state, norm = self.state[param], param.grad.square().sum()
                norm = norm.full_tensor() if hasattr(norm, "full_tensor") else norm
                group["total"] += norm.item()
                state["norm"] = 0.9 * state.get("norm", norm) + 0.1 * norm
                state["exp_avg"] = 0.9 * state.get("exp_avg", 0) + param.grad / (state["norm"].sqrt() + 1e-8).item()
                param.sub_(state["exp_avg"], alpha=group["lr"] / (1 + group["total"]))


class Anchored(torch.optim.Optimizer):
    """Remembers where it began: as Prodigy does, in a single zero where a tensor began as all zeros."""

    def __init__(self, groups):
        super().__init__(groups, {"lr": 1e-1})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                start = self.state[param].setdefault("start", param.clone() if param.any() else torch.zeros(()))
                param.sub_(param.grad + (param - start), alpha=group["lr"])


class InGroups(torch.optim.Optimizer):
    """As GrokAdamW does, it keeps its momentum in the groups, by parameter."""

    def __init__(self, groups):
        super().__init__(groups, {"lr": 1e-1})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                momentum = group.setdefault("state", {}).setdefault(param, torch.zeros_like(param))
                param.sub_(momentum.mul_(0.9).add_(param.grad), alpha=group["lr"])


class Warm(torch.optim.AdamW):
    """Keeps a counter on itself, and saves it as torch says to."""

    count = 0

    def step(self, closure=None):
        self.count += 1
        for group in self.param_groups:
            group["eps"] = 1e-2 / self.count
        return super().step(closure)

    def state_dict(self):
        return super().state_dict() | {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]
        super().load_state_dict(state)


def hooked(groups):
    """The same through hooks."""
    optimizer, counter = torch.optim.AdamW(groups), {"count": 0}

    def count(optimizer, *_):
        counter["count"] += 1
        for group in optimizer.param_groups:
            group["eps"] = 1e-2 / counter["count"]

    optimizer.register_step_pre_hook(count)
    optimizer.register_state_dict_post_hook(lambda _, state: state | counter)
    optimizer.register_load_state_dict_pre_hook(lambda _, state: counter.update(count=state["count"]))
    return optimizer


class Lookahead(torch.optim.Optimizer):
    """Wraps another optimizer, and has a state dict of its own form."""

    def __init__(self, groups):
        self.inner = torch.optim.AdamW(groups, lr=1e-2)
        super().__init__(self.inner.param_groups, {})
        self.inner.param_groups, self.slow = self.param_groups, {}

    @torch.no_grad()
    def step(self):
        self.inner.param_groups = self.param_groups
        self.inner.step()
        for group in self.param_groups:
            for param in group["params"]:
                param.copy_(self.slow.setdefault(param, param.clone()).lerp_(param, 0.5))

    def state_dict(self):
        self.inner.param_groups = self.param_groups
        return {"inner": self.inner.state_dict(), "slow": self.slow}

    def load_state_dict(self, state):
        self.inner.param_groups = self.param_groups
        self.inner.load_state_dict(state["inner"])
        self.param_groups, self.slow = self.inner.param_groups, state["slow"]


class Hiding(torch.optim.Optimizer):
    """Wraps another optimizer and, as SAM does, leaves that one's state out of its state dict."""

    def __init__(self, groups):
        super().__init__(groups, {})
        self.base = torch.optim.AdamW(self.param_groups, lr=1e-2)

    def step(self):
        self.base.param_groups = self.param_groups
        self.base.step()


class Side(enum.Enum):
    LEFT, RIGHT = 1, 2


class Projector:
    def __init__(self, grad):
        self.side, self.basis = Side.LEFT, torch.stack([grad.flatten(), grad.flatten().sign()], 1).t()


class Projecting(torch.optim.Optimizer):
    """Keeps an object, a shape, a history, a string and a generator, as GaLore and its kin do."""

    def __init__(self, groups):
        super().__init__(groups, {"lr": 1e-2})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                state = self.state[param]
                if not state:
                    state.update(projector=Projector(param.grad), shape=param.shape, history=deque(maxlen=2))
                    state.update(mode="sign", noise=torch.Generator().manual_seed(1), nothing=None)
                state["history"].append(param.grad.clone())
                assert state["projector"].side is Side.LEFT and state["mode"] == "sign" and state["nothing"] is None
                direction = state["projector"].basis.mean(0).view(state["shape"]) * state["shape"].numel() ** -0.5
                rate = group["lr"] * torch.rand((), generator=state["noise"]).item()
                param.sub_(sum(state["history"]) + direction, alpha=rate)


class RowWise(torch.optim.Optimizer):
    """Keeps sums over columns, which under FSDP2 are sharded as the parameter's rows are."""

    def __init__(self, groups):
        super().__init__(groups, {"lr": 1e-2})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                state, square = self.state[param], param.grad.square()
                state["rows"] = state.get("rows", 0) * 0.5 + (square.sum(1, keepdim=True) if param.ndim > 1 else square)
                param.sub_(param.grad / (state["rows"] + 1e-4).sqrt(), alpha=group["lr"])


class Factored(torch.optim.Optimizer):
    """Keeps sums over rows, which under FSDP2 are partial sums on each rank."""

    def __init__(self, groups):
        super().__init__(groups, {"lr": 1e-2})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                state = self.state[param]
                state["columns"] = state.get("columns", 0) * 0.5 + param.grad.square().sum(0, keepdim=True)
                param.sub_(param.grad / (state["columns"] + 1e-4).sqrt(), alpha=group["lr"])
