"""A calculation, not a measurement: the share of a large job's time that goes into steps which are kept.

    python -m benchmarks.goodput --failures-a-day 0.5 3

Every input is an assumption, and has a flag. The defaults are for a 70B model on 1,024 GPUs.
"""

import argparse
from dataclasses import dataclass

DAY = 86400


@dataclass(frozen=True)
class Place:
    """One way to save. All in seconds."""

    blocked: float
    # From the start of a save to its commit. Saves cannot follow each other faster.
    whole: float
    load: float

    def loss(self, interval, failures):
        """The share of time lost to saves, redone steps and loads. `failures` a second resume from here."""
        lag = self.whole - self.blocked
        return self.blocked / interval + failures * (interval / 2 + lag + self.load)

    def least_loss(self, failures, step):
        """At the best interval, which is Young's, if the storage keeps up with it."""
        interval = max((2 * self.blocked / failures) ** 0.5, self.whole, step)
        return self.loss(interval, failures)


def arguments(words):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--failures-a-day", type=float, nargs="+", default=[0.5, 3, 12])
    for flag, default, meaning in [
        ("--gigabytes", 840, "in a checkpoint"),
        ("--storage-speed", 5, "GB/s of the shared storage, for the whole job"),
        ("--step", 10, "seconds"),
        ("--restart", 180, "seconds from a failure until the new job begins to load"),
        ("--blocked", 0.1, "seconds for which a background save stops training"),
        ("--memory-whole", 2, "seconds until a save to memory is whole, and also for its load"),
        ("--node-lost", 0.5, "the share of failures that lose a node's memory"),
        ("--copies-lost", 0.05, "the share of failures that lose all copies of some file"),
    ]:
        parser.add_argument(flag, type=float, default=default, help=f"{meaning} (%(default)s)")
    return parser.parse_args(words)


def goodputs(args, failures_a_day):
    """To first order: losses add up, and no failure strikes during the recovery from another."""
    failures, step, transfer = failures_a_day / DAY, args.step, args.gigabytes / args.storage_speed
    blocking, background = Place(transfer, transfer, transfer), Place(args.blocked, transfer, transfer)
    memory = Place(args.blocked, args.memory_whole, args.memory_whole)

    def with_memory(lost, interval=None):
        """The failures that take the memory fall back on background saves to the shared storage."""
        rate = failures * (1 - lost)
        fast = memory.loss(interval, rate) if interval else memory.least_loss(rate, step)
        return fast + background.least_loss(failures * lost, step)

    losses = {
        "Blocking saves to shared storage": blocking.least_loss(failures, step),
        "Background saves to shared storage": background.least_loss(failures, step),
        "Also to memory, with no peer copies": with_memory(args.node_lost),
        "Also to memory, with peer copies": with_memory(args.copies_lost),
        "The same, at every step": with_memory(args.copies_lost, step),
        "The restarts alone": 0,
    }
    return {name: 1 - loss - failures * args.restart for name, loss in losses.items()}


def main(words=None):
    args = arguments(words)
    columns = [goodputs(args, rate) for rate in args.failures_a_day]
    print(f"| Calculated goodput, by failures a day | {' | '.join(f'{rate:g}' for rate in args.failures_a_day)} |")
    print("|---" * (len(columns) + 1) + "|")
    for name in columns[0]:
        print(f"| {name} | {' | '.join(f'{column[name]:.1%}' for column in columns)} |")


if __name__ == "__main__":
    main()
