"""The commands' reports, as lines of text or as JSON."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from rich import filesize

from unified_ckpt.errors import listing, some

Report = dict[str, Any]
_MOST_LINES = 20
_KIND_LABELS = {"parameter": "trained", "buffer": "buffers", "optimizer": "moments"}
_SETTINGS = ("lr", "weight_decay", "betas", "momentum")
_SHARDINGS = {"unsharded": "DDP", "optimizer_sharded": "ZeRO-1 or 2", "fully_sharded": "ZeRO-3 or FSDP"}
_LEFTOVER_STATES = {
    "dead": "it failed, or was replaced or half deleted",
    "stopped": "its job ended while writing it",
    "running": "a process on this machine is still writing it",
    "elsewhere": "it was begun on another machine, whose job may still be running",
    "committing": "a job that cannot be seen from here was about to commit it",
    "finished": "it was written to the end, and no manifest in sight names it",
    "empty": "it holds no finished file",
    "spare": "a job that has ended kept it for its next save to memory",
}


def show(report: Report, as_json: bool, lines: Callable[[Report], Iterator[str]]) -> None:
    if as_json:
        # JSON has no infinity, and settings may be tensors.
        text = json.dumps(report, default=lambda value: value.tolist() if hasattr(value, "tolist") else str(value))
        print(json.dumps(json.loads(text, parse_constant=str), indent=2))
    else:
        print("\n".join(lines(report)))


def inspection(report: Report) -> Iterator[str]:
    blocks = [[("path", report["path"]), ("format", report["format"]), *_model_rows(report)]]
    blocks += [list(_model_rows(part)) for part in report["parts"].values()]
    if "resume" in report:
        blocks.append(list(_resume_rows(report["resume"])))
    yield "\n\n".join("\n".join(f"{label:<10} {value}" for label, value in rows) for rows in blocks)


def _resume_rows(resume: Report) -> Iterator[tuple[str, str]]:
    yield "resumes", f"{'yes' if resume['resumes'] else 'no'}, on {resume['ranks']} rank(s)"
    if batch := resume["batch"]:
        yield "batch", "{replicas} x batch {per_device} x accumulation {accumulation} = {total}".format(**batch)
    for sharding, size in resume["bytes_per_rank"].items():
        yield "each rank", f"{filesize.decimal(size)} of weights and optimizer state under {_SHARDINGS[sharding]}"
    yield from (("obstacle", text) for text in resume["obstacles"])
    yield from (("caution", text) for text in resume["cautions"])


def _model_rows(report: Report) -> Iterator[tuple[str, Any]]:
    if report["part"] is not None:
        yield "part", repr(report["part"])
    if report["lossy"]:
        yield "lossy", ", ".join(f"{key}={value}" for key, value in report["lossy"].items())
    if report["not_finite"]:
        yield "diverged" if report["diverged"] else "caution", report["not_finite"]
    if report["step"] is not None:
        yield "step", report["step"]
    yield "saved by", ", ".join([f"{report['world_size']} rank(s)", *report["layout"].values()])
    for kind, count in report["elements"].items():
        yield _KIND_LABELS.get(kind, kind), f"{count:,} elements, {filesize.decimal(report['bytes'][kind])}"
    if report["optimizer"]:
        yield from _optimizer_rows(report["optimizer"])
    for alias, name in list(report["ties"].items())[:_MOST_LINES]:
        yield "tied", f"{alias} = {name}"
    if report["sections"]:
        yield "holds", some(report["sections"], _MOST_LINES)
    yield from (("special", text) for text in report["special"])
    yield from (("absent", text) for text in report["absent"])
    yield from (("note", text) for text in report["notes"])


def _optimizer_rows(optimizer: Report) -> Iterator[tuple[str, str]]:
    steps = f" at step {some(optimizer['steps'])}" if optimizer["steps"] else ""
    yield "optimizer", f"{optimizer['class'] or 'class unknown'}: {some(optimizer['state']) or 'no state'}{steps}"
    for group in optimizer["groups"]:
        settings = "".join(f", {key} {group[key]}" for key in _SETTINGS if key in group)
        yield "group", f"{group['params']} parameters{settings}"


def verdict(report: Report) -> Iterator[str]:
    yield f"{report['path']} is whole{_with_parts(report)}: {filesize.decimal(report['bytes'])} read."
    if report["not_finite"]:
        yield f"{'The run had diverged' if report['diverged'] else 'Caution'}: {report['not_finite']}."
    if unchecked := report["without_checksums"]:
        yield f"Only the size was checked of files that carry no checksums:{listing(unchecked)}"


def differences(report: Report) -> Iterator[str]:
    worst = sorted(report["tensors"].items(), key=lambda item: -item[1]["largest"])
    lists = [
        (
            "Tensors that differ",
            [f"{name}: by up to {gap['largest']:.3g}, in {gap['elements']:,} elements" for name, gap in worst],
        ),
        ("Values that differ", [f"{name}: {a} and {b}" for name, (a, b) in report["values"].items()]),
    ]
    for side in ("first", "second"):
        parts = [f"the part {name!r}" for name in report[f"parts_only_in_{side}"]]
        lists.append((f"Only in {report[side]}", parts + report[f"only_in_{side}"]))
    yield from (f"{title}:{listing(lines, _MOST_LINES)}" for title, lines in lists if lines)
    yield f"{len(worst):,} of {report['compared']:,} tensors differ. The largest difference is {report['largest']:.3g}."
    for name, part in report["parts"].items():
        yield f"\nPart {name!r}"
        yield from differences(part)


def exported(report: Report) -> Iterator[str]:
    return (f"Wrote {report[key]}" for key in ("model", "optimizer") if key in report)


def converted(report: Report) -> Iterator[str]:
    yield f"Wrote {report['path']} ({report['format']}) from {report['source']}{_with_parts(report)}"


def leftovers(report: Report) -> Iterator[str]:
    items = report["leftovers"]
    if not items:
        yield f"{report['path']} has no leftovers of unfinished saves."
        return
    for item in items:
        action = "" if report["dry_run"] else "Removed " if item["removed"] else "Kept "
        yield f"{action}{item['path']} ({filesize.decimal(item['bytes'])}): {_LEFTOVER_STATES[item['state']]}"
    if not report["dry_run"]:
        yield f"Freed {filesize.decimal(sum(item['bytes'] for item in items if item['removed']))}."
        return
    if any(item["state"] == "finished" for item in items):
        yield (
            "On a node's own disk, or a mount that caches listings, data with no manifest in sight may belong to a "
            "whole checkpoint."
        )
    yield "Nothing was removed. Make sure that no job is saving here, and then pass --yes."


def _with_parts(report: Report) -> str:
    return f", with the parts {', '.join(map(repr, report['parts']))}" if report.get("parts") else ""
