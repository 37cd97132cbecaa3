"""The commands' reports, as lines of text or as JSON."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from rich import filesize

from unified_ckpt import errors

_MOST_LINES = 20


def show(report: dict[str, Any], as_json: bool, lines: Callable[[dict[str, Any]], Any]) -> None:
    if as_json:
        # JSON has no infinity, and settings may be tensors.
        text = json.dumps(report, default=lambda value: value.tolist() if hasattr(value, "tolist") else str(value))
        print(json.dumps(json.loads(text, parse_constant=str), indent=2))
    else:
        print("\n".join(lines(report)))


def inspection(report: dict[str, Any]) -> Iterator[str]:
    optimizer, layout = report["optimizer"], [f"{report['world_size']} rank(s)", *report["layout"].values()]
    rows = [
        ("path", report["path"]),
        ("format", report["format"]),
        ("lossy", report["lossy"] and ", ".join(f"{key}={value}" for key, value in report["lossy"].items())),
        ("step", report["step"]),
        ("saved by", ", ".join(layout)),
    ]
    for kind, count in report["elements"].items():
        label = {"parameter": "trained", "buffer": "buffers", "optimizer": "moments"}.get(kind, kind)
        rows.append((label, f"{count:,} elements, {filesize.decimal(report['bytes'][kind])}"))
    if optimizer:
        steps = f" at step {errors.some(optimizer['steps'])}" if optimizer["steps"] else ""
        rows.append(
            (
                "optimizer",
                f"{optimizer['class'] or 'class unknown'}: {errors.some(optimizer['state']) or 'no state'}{steps}",
            )
        )
        for group in optimizer["groups"]:
            settings = (f", {key} {group[key]}" for key in ("lr", "weight_decay", "betas", "momentum") if key in group)
            rows.append(("group", f"{group['params']} parameters{''.join(settings)}"))
    rows += [("tied", f"{alias} = {name}") for alias, name in list(report["ties"].items())[:_MOST_LINES]]
    rows += [("holds", errors.some(report["sections"], _MOST_LINES) or None)]
    rows += [*(("absent", text) for text in report["absent"]), *(("note", text) for text in report["notes"])]
    return (f"{label:<10} {value}" for label, value in rows if value is not None)


def verdict(report: dict[str, Any]) -> Iterator[str]:
    yield f"{report['path']} is whole: {filesize.decimal(report['bytes'])} read."
    if unchecked := report["without_checksums"]:
        yield f"Only the size was checked of files that carry no checksums:{errors.listing(unchecked)}"


def differences(report: dict[str, Any]) -> Iterator[str]:
    worst = sorted(report["tensors"].items(), key=lambda item: -item[1]["largest"])
    parts = {
        "Tensors that differ": [
            f"{name}: by up to {d['largest']:.3g}, in {d['elements']:,} elements" for name, d in worst
        ],
        "Values that differ": [f"{name}: {a} and {b}" for name, (a, b) in report["values"].items()],
        f"Only in {report['first']}": report["only_in_first"],
        f"Only in {report['second']}": report["only_in_second"],
    }
    yield from (f"{title}:{errors.listing(lines, _MOST_LINES)}" for title, lines in parts.items() if lines)
    yield f"{len(worst):,} of {report['compared']:,} tensors differ. The largest difference is {report['largest']:.3g}."
