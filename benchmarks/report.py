"""Tables and a plot of the figures that `benchmarks.live --json` kept.

python -m benchmarks.report RUN.json... [--plot FILE.svg]     # the plot needs matplotlib
"""

import argparse
import json
from pathlib import Path
from statistics import median

# A label, what they take and what we take.
CONTESTS = [
    ("Save / stock", "save: stock", "save: ours"),
    ("Save / raw disk", "save: raw disk", "save: ours"),
    ("Blocked by a background save / stock save", "save: stock", "background: blocked"),
    ("Resume / ds_to_universal and its load", "resume: stock", "resume: ours"),
    ("Resume / the same, less its start-up", "resume: stock, less start-up", "resume: ours"),
    ("Gather / safe_get_full and torch.save", "gather: stock", "gather: ours"),
    ("FSDP2 save / DCP", "FSDP2 save: DCP", "FSDP2 save: ours"),
    ("FSDP2 resume / DCP", "FSDP2 resume: DCP", "FSDP2 resume: ours"),
]
GROWTH = [
    ("A step beside a background save", "step: beside a background save", "step: alone"),
    ("A save of ten times the model", "save: ours", "save: ours, a tenth"),
    ("A resume of ten times the model", "resume: ours", "resume: ours, a tenth"),
]


def medians(run):
    found = {name: median(values[0] for values in rounds) for name, rounds in run["figures"].items()}
    found["resume: stock"] = found["resume: stock convert"] + found["resume: stock load"]
    found["resume: stock, less start-up"] = found["resume: stock"] - found["resume: stock start-up"]
    return found


def tables(run):
    middle = medians(run)
    lines = [run["title"], "", f"{'':32}{'median s':>9}{'host MiB':>10}{'GPU MiB':>9}   each round"]
    for name, rounds in sorted(run["figures"].items()):
        seconds, *peaks = zip(*rounds)
        memory = f"{max(peaks[0]):10.0f}{max(peaks[1]):9.0f}" if peaks else ""
        if name != "resume: bytes read":
            lines.append(f"{name:32}{middle[name]:9.3f}{memory:19}   {' '.join(f'{s:.3f}' for s in seconds)}")
    lines += ["", *(f"{label:44}{middle[a] / middle[b]:7.2f}x as fast" for label, a, b in CONTESTS)]
    lines += [f"{label:44}{middle[a] / middle[b]:7.2f}x as long" for label, a, b in GROWTH]
    return "\n".join([*lines, f"{'Bytes read in a resume':44}{middle['resume: bytes read']:7.2f}x the checkpoint"])


def plot(runs, file):
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(9, 5), layout="constrained")
    height = 0.8 / len(runs)
    for number, run in enumerate(runs):
        middle = medians(run)
        ratios = [middle[theirs] / middle[ours] for _, theirs, ours in CONTESTS]
        places = [row - 0.4 + height * (number + 0.5) for row in range(len(ratios))]
        bars = axes.barh(places, [ratio - 1 for ratio in ratios], height, left=1, label=run["title"])
        axes.bar_label(bars, [f"{ratio:.1f}x" for ratio in ratios], padding=3, fontsize=8)
    axes.set_yticks(range(len(CONTESTS)), [label for label, *_ in CONTESTS])
    axes.set(xscale="log", xlabel="Their time over ours. Right of the line, we are faster.")
    axes.set_xlim(axes.get_xlim()[0] / 1.6, axes.get_xlim()[1] * 1.6)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", frameon=False)
    figure.savefig(file, metadata={"Date": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    runs = [json.loads(path.read_bytes()) for path in args.runs]
    print(*map(tables, runs), sep="\n\n")
    if args.plot:
        plot(runs, args.plot)
