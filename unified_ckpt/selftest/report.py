"""The selftest's results, as one table or as JSON."""

from __future__ import annotations

import importlib.metadata
import json
import platform
from dataclasses import asdict, dataclass, field

import torch
from rich import filesize

from unified_ckpt import __version__
from unified_ckpt.errors import some

_LIBRARIES = ("deepspeed", "transformers", "accelerate", "fsspec")
_HEADINGS = ("Check", "Result", "Speed", "Blocked", "Device memory before", "after")


@dataclass
class Check:
    """One row of the table, for one rank or for all."""

    name: str
    # Why it failed. It passed if there are none.
    problems: list[str] = field(default_factory=list)
    # The bytes of state that all ranks together moved, and the time until they were safe.
    bytes: int | None = None
    seconds: float | None = None
    # How much of that time training could not use.
    blocked_seconds: float | None = None
    # Bytes in use on the device, as its driver counts them. None on CPUs.
    device_memory_before: int | None = None
    device_memory_after: int | None = None

    @property
    def bytes_per_second(self) -> float | None:
        return self.bytes / self.seconds if self.bytes and self.seconds else None

    @property
    def memory_growth(self) -> int:
        if self.device_memory_before is None or self.device_memory_after is None:
            return 0
        return self.device_memory_after - self.device_memory_before


def merge(checks_by_rank: list[list[Check]]) -> list[Check]:
    """One row for each check, with the slowest rank's times and the memory of the device that grew most."""
    rows: dict[str, dict[int, Check]] = {}
    for rank, checks in enumerate(checks_by_rank):
        for check in checks:
            rows.setdefault(check.name, {})[rank] = check
    merged = []
    for name, by_rank in rows.items():
        slowest = max(by_rank.values(), key=lambda check: check.seconds or 0)
        most_blocked = max(by_rank.values(), key=lambda check: check.blocked_seconds or 0)
        most_grown = max(by_rank.values(), key=lambda check: check.memory_growth)
        merged.append(
            Check(
                name,
                _with_their_ranks(by_rank),
                slowest.bytes,
                slowest.seconds,
                most_blocked.blocked_seconds,
                most_grown.device_memory_before,
                most_grown.device_memory_after,
            )
        )
    return merged


def _with_their_ranks(by_rank: dict[int, Check]) -> list[str]:
    """Each problem once, after the ranks that have it unless all do."""
    ranks_of: dict[str, list[int]] = {}
    for rank, check in by_rank.items():
        for problem in check.problems:
            ranks_of.setdefault(problem, []).append(rank)
    return [
        problem if len(ranks) == len(by_rank) else f"Rank {some(ranks)}: {problem}"
        for problem, ranks in ranks_of.items()
    ]


@dataclass
class Report:
    folder: str
    ranks: int
    checks: list[Check] = field(default_factory=list)
    # What the workers found: the device, the backend and their versions.
    setup: dict[str, str] = field(default_factory=dict)
    # Whether the last check was reached. An error ends the run, but a wrong value does not.
    complete: bool = False

    @property
    def passed(self) -> bool:
        return self.complete and not any(check.problems for check in self.checks)

    def as_json(self) -> str:
        checks = [
            {"passed": not check.problems, **asdict(check), "bytes_per_second": check.bytes_per_second}
            for check in self.checks
        ]
        report = {"passed": self.passed, **asdict(self), "checks": checks, "versions": _versions()}
        return json.dumps(report, indent=2)

    def as_table(self) -> str:
        rows = [_HEADINGS, *map(_cells, self.checks)]
        widths = [max(map(len, column)) for column in zip(*rows)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        facts = [self.setup[key] for key in ("device", "backend", "precision") if key in self.setup]
        title = f"Selftest in {self.folder}: {', '.join([f'{self.ranks} rank(s)', *facts])}"
        return "\n".join([title, "", *table, "", self.verdict()])

    def verdict(self) -> str:
        if self.passed:
            return f"All {len(self.checks)} checks passed."
        lines = []
        for check in self.checks:
            if check.problems:
                lines.append(f"FAILED: {check.name}")
                lines += [f"  {line}" for problem in check.problems for line in problem.splitlines()]
        if not self.complete:
            lines.append("The remaining checks did not run.")
        return "\n".join(lines)


def _cells(check: Check) -> tuple[str, ...]:
    speed, blocked = check.bytes_per_second, check.blocked_seconds
    memory = (check.device_memory_before, check.device_memory_after)
    return (
        check.name,
        "FAILED" if check.problems else "ok",
        "-" if speed is None else f"{filesize.decimal(int(speed))}/s",
        "-" if blocked is None else f"{blocked:.3f} s",
        *("-" if used is None else f"{used >> 20:,} MiB" for used in memory),
    )


def _versions() -> dict[str, str]:
    versions = {"unified_ckpt": __version__, "python": platform.python_version(), "system": platform.platform()}
    versions["torch"] = torch.__version__  # its package's version may lack the build, such as +cu124
    return versions | {library: importlib.metadata.version(library) for library in _LIBRARIES}
