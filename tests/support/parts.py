"""A job with several models, as in RLHF: two engines, and an average of the first one's weights."""

import deepspeed
import torch
import torch.distributed as dist

from tests.support import models
from tests.support.engines import train
from tests.support.faults import scheduled_engine, whole_state


class Average:
    """Like the EMA helpers of diffusers and timm: no module, and nothing in it until the first update."""

    def __init__(self):
        self.updates, self.shadow = 0, []

    def update(self, params):
        self.shadow = [0.9 * old + 0.1 * new for old, new in zip(self.shadow or params, params)]
        self.updates += 1

    def state_dict(self):
        return {"updates": self.updates, "shadow": self.shadow}

    def load_state_dict(self, state):
        self.updates, self.shadow = state["updates"], state["shadow"]


class ActorCritic:
    """The critic takes two steps for each of the actor's."""

    def __init__(self, actor_layout, critic_layout, seed):
        self.actor, self.critic = scheduled_engine(actor_layout, seed), scheduled_engine(critic_layout, seed + 100)
        self.ema, self.average = models.build(models.Odd, seed + 200).requires_grad_(False), Average()
        self.parts = {"critic": self.critic, "ema": self.ema, "average": self.average}
        self.losses = []

    def advance(self):
        step = self.actor.global_steps
        self.losses += train(self.actor, [step]) + train(self.critic, [1000 + 2 * step, 1001 + 2 * step])
        with deepspeed.zero.GatheredParameters(list(self.actor.parameters())), torch.no_grad():
            params = [param.detach().float().cpu().clone() for param in self.actor.parameters()]
        for mean, param in zip(self.ema.parameters(), params):
            mean.lerp_(param, 0.1)
        self.average.update(params)
        return step + 1

    def save(self, folder, **options):
        return self.actor.save_unified(folder, parts=self.parts, **options)

    def load(self, folder, **options):
        return self.actor.load_unified(folder, parts=self.parts, **options)

    def state(self):
        """The same on every rank."""
        dist.barrier()
        state = {f"{key} of the critic": value for key, value in whole_state(self.critic).items()}
        state |= {f"ema/{name}": value.clone() for name, value in self.ema.state_dict().items()}
        state |= {f"average/{number}": value for number, value in enumerate(self.average.shadow)}
        return whole_state(self.actor) | state | {"updates": torch.tensor(self.average.updates)}
