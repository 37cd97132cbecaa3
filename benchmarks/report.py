"""Tables and a plot of the figures that `benchmarks.live --json` kept.

python -m benchmarks.report RUN.json [--plot FILE.svg] [--manual]     # the last two need matplotlib
"""

import argparse
import json
import re
from pathlib import Path
from statistics import median
from typing import NamedTuple

MANUAL = Path(__file__).parent.parent / "docs" / "performance.md"


class Contest(NamedTuple):
    task: str
    against: str
    # The names of the two figures.
    theirs: str
    ours: str
    # The least ratio that we aim for.
    target: float | None = None


CONTESTS = [
    Contest("Trainer: save", "Stock Trainer", "Trainer save: stock", "Trainer save: ours", 4),
    Contest("Trainer: save", "The raw disk", "Trainer save: raw disk", "Trainer save: ours", 0.8),
    Contest(
        "Trainer: blocked by a background save", "A stock save", "Trainer save: stock", "Trainer save: blocked", 60
    ),
    Contest("Trainer: resume, to the first step", "Stock Trainer", "Trainer resume: stock", "Trainer resume: ours", 2),
    Contest(
        "Trainer: resume, to the first step",
        "Set-up and bare reads",
        "Trainer resume: floor",
        "Trainer resume: ours",
        1 / 1.2,
    ),
    Contest("Engine: save", "`save_checkpoint`", "save: stock", "save: ours"),
    Contest("Engine: save", "The raw disk", "save: raw disk", "save: ours", 0.8),
    Contest("Engine: blocked by a background save", "A stock save", "save: stock", "background: blocked", 60),
    Contest("Engine: resume on a new size", "`ds_to_universal` and its load", "resume: stock", "resume: ours", 12),
    Contest(
        "Engine: resume on a new size", "The same, less its start-up", "resume: stock, less start-up", "resume: ours"
    ),
    Contest("Engine: resume on a new size", "Bare reads", "resume: bare reads", "resume: ours", 1 / 1.2),
    Contest("Engine: gather", "`safe_get_full_optimizer_state`", "gather: stock", "gather: ours"),
    Contest("FSDP2: save", "DCP", "FSDP2 save: DCP", "FSDP2 save: ours"),
    Contest("FSDP2: resume on a new size", "DCP", "FSDP2 resume: DCP", "FSDP2 resume: ours"),
    Contest("FSDP2: save at 0.3 GB/s", "DCP", "slow save: DCP", "slow save: ours", 0.95),
    Contest("S3 at 30 ms: save", "DCP through fsspec", "S3 save: DCP", "S3 save: ours", 2),
    Contest("S3 at 30 ms: save", "Bare uploads", "S3 save: bare uploads", "S3 save: ours"),
    Contest("S3 at 30 ms: resume on a new size", "DCP through fsspec", "S3 resume: DCP", "S3 resume: ours", 2),
    Contest("`export --model`", "`zero_to_fp32.py`", "zero_to_fp32.py", "export --model", 2),
]


class Amount(NamedTuple):
    label: str
    name: str
    form: str
    # The most that we aim for.
    target: float | None = None


AMOUNTS = [
    Amount("Bytes read by Trainer's resume, to those saved", "Trainer resume: bytes read", "{:.2f}x", 1.1),
    Amount("Bytes read by the engine's resume, to those saved", "resume: bytes read", "{:.2f}x"),
    Amount("A step beside a background save, to one alone", "step: slowed", "{:.2f}x"),
    Amount("Memory for a save", "MiB save: ours", "{:.0f} MiB", 256),
    Amount("Memory for a load", "MiB second load: ours", "{:.0f} MiB", 256),
    Amount("Memory for a gather", "MiB gather: ours", "{:.0f} MiB", 256),
    Amount("The most of those three, for a tenth of the model", "MiB of a tenth", "{:.0f} MiB", 256),
    Amount("Memory for a save to S3", "MiB S3 save: ours", "{:.0f} MiB", 256),
    Amount("Memory for stock's gather", "MiB gather: stock", "{:,.0f} MiB"),
    Amount("{light_ranks:,} ranks: exchanges in a save", "coordination: exchanges", "{:.0f}", 4),
    Amount("{light_ranks:,} ranks: exchanges in a job's first save", "coordination: exchanges, first save", "{:.0f}"),
    Amount(
        "{light_ranks:,} ranks: the most store calls by one rank in a save", "coordination: store calls", "{:.0f}", 200
    ),
    Amount("{light_ranks:,} ranks: a save, with all ranks on this machine", "coordination: seconds", "{:.1f} s"),
    Amount("{light_ranks:,} ranks: one exchange", "coordination: one exchange", "{:.2f} s"),
    Amount(
        "70B on 1,024 ranks: the most of the model's files that one rank writes", "70B: largest share", "{:.1%}", 0.05
    ),
]


def summary(run):
    """The median of each figure, the peak of each memory, and what follows from those."""
    found = {name: median(values[0] for values in rounds) for name, rounds in run["figures"].items()}
    found |= {f"MiB {name}": max(row[1] for row in rounds) for name, rounds in run["figures"].items() if rounds[0][1:]}
    if "resume: ours" in found:
        found["resume: stock"] = found["resume: stock convert"] + found["resume: stock load"]
        found["resume: stock, less start-up"] = found["resume: stock"] - found["resume: stock start-up"]
        found["step: slowed"] = found["step: beside a background save"] / found["step: alone"]
        found["MiB of a tenth"] = max(found[f"MiB {task}: ours, a tenth"] for task in ("save", "second load", "gather"))
    if "Trainer resume: ours" in found:
        found["Trainer resume: floor"] = found["Trainer resume: set-up"] + found["Trainer resume: bare reads"]
    return found


def title(run):
    ranks = f"saved on {run['save_ranks']} ranks and resumed on {run['resume_ranks']}"
    return f"{run['hardware']}, {run['millions']:g}M parameters, {ranks}"


def tables(run, with_targets):
    """In Markdown."""
    found = summary(run)
    contests = [["Task", "Against", "Theirs, s", "Ours, s", "Ratio", "Target"]]
    for task, against, theirs, ours, target in (contest for contest in CONTESTS if contest.ours in found):
        ratio = found[theirs] / found[ours]
        verdict = _verdict(_times(target), ratio >= target) if target else ""
        contests.append([task, against, f"{found[theirs]:.2f}", f"{found[ours]:.{2 + (found[ours] < 0.1)}f}"])
        contests[-1] += [_times(ratio), verdict]
    amounts = [["Measure", "Ours", "Target"]]
    for label, name, form, target in (amount for amount in AMOUNTS if amount.name in found):
        verdict = _verdict(form.format(target), found[name] <= target) if target else ""
        amounts.append([label.format(**run), form.format(found[name]), verdict])
    return "\n\n".join(
        _markdown([row if with_targets else row[:-1] for row in rows]) for rows in (contests, amounts) if rows[1:]
    )


def text(run):
    lines = [title(run), "", f"{'':40}{'median':>9}{'host MiB':>10}{'GPU MiB':>9}   each round"]
    for name, rounds in sorted(run["figures"].items()):
        values, *peaks = zip(*rounds)
        memory = f"{max(peaks[0]):10.0f}{max(peaks[1]):9.0f}" if peaks else ""
        lines.append(f"{name:40}{median(values):9.3f}{memory:19}   {' '.join(f'{value:.3f}' for value in values)}")
    return "\n".join([*lines, "", tables(run, with_targets=True)])


def plot(run, file):
    from matplotlib import pyplot

    found = summary(run)
    contests = [contest for contest in CONTESTS if contest.ours in found]
    ratios = [found[contest.theirs] / found[contest.ours] for contest in contests]
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure, axes = pyplot.subplots(figsize=(9, 1 + 0.3 * len(contests)), layout="constrained")
    bars = axes.barh(range(len(ratios)), [ratio - 1 for ratio in ratios], 0.7, left=1)
    axes.bar_label(bars, map(_times, ratios), padding=3)
    axes.set_yticks(range(len(ratios)), [f"{task} / {against}".replace("`", "") for task, against, *_ in contests])
    axes.set(xscale="log", xlabel="Their time over ours. Right of the line, we are faster.")
    axes.set_xlim(min(*ratios, 1) / 1.8, max(*ratios, 1) * 1.8)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.xaxis.set_minor_formatter("")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    figure.suptitle(title(run))
    figure.savefig(file, metadata={"Date": None})


def rewrite_manual(run):
    block = f"<!-- figures -->\n{title(run)}.\n\n{tables(run, with_targets=False)}\n<!-- end -->"
    MANUAL.write_text(re.sub("<!-- figures -->.*<!-- end -->", lambda _: block, MANUAL.read_text(), flags=re.DOTALL))
    plot(run, MANUAL.with_suffix(".svg"))


def _times(ratio):
    return f"{ratio:.{2 if ratio < 2 else 1 if ratio < 20 else 0}f}x"


def _verdict(target, is_met):
    return f"{target}, {'met' if is_met else 'missed'}"


def _markdown(rows):
    header, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *body])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", type=Path)
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--manual", action="store_true", help="rewrite the table and the plot of docs/performance.md")
    args = parser.parse_args()
    kept = json.loads(args.run.read_bytes())
    print(text(kept))
    if args.plot:
        plot(kept, args.plot)
    if args.manual:
        rewrite_manual(kept)
