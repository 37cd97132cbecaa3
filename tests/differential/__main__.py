"""The whole sweep: `python -m tests.differential`. It prints a line for each case, and then the manual's table."""

import argparse
import dataclasses
import json
import os
import re
import sys
import warnings
from collections import Counter
from pathlib import Path

# bitsandbytes would ask the Hub for a kernel.
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

from tests.differential.catalog import CASES, GROUPS
from tests.differential.judge import Verdict, judge

HEADINGS = {"ddp": "DDP", "fsdp2": "FSDP2", "zero1": "ZeRO-1", "zero2": "ZeRO-2", "zero3": "ZeRO-3"}
HEADINGS["plain"] = "One process only"
LEGEND = """\
What does not reshard resumes on the rank count and backend that saved, unless it is refused before the first step.
(+): stock's own resume fails or is not exact.\
"""


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.differential", description=__doc__)
    parser.add_argument("-k", default="", metavar="REGEX", help="run only the cases whose names match")
    parser.add_argument("--results", type=Path, default=Path("build/sweep.jsonl"), help="where verdicts are appended")
    parser.add_argument(
        "--only",
        nargs="*",
        choices=["new", "failed", "passed", "unrunnable"],
        help="run only the cases that stand so in the results; with no word, just print the table",
    )
    parser.add_argument("--shard", default="1/1", metavar="I/N", help="run every Nth case, beside other processes")
    parser.add_argument("--verbose", action="store_true", help="print faults in full")
    return parser.parse_args()


def read_results(path):
    """The last verdict on each case."""
    rows = map(json.loads, path.read_text().splitlines()) if path.exists() else []
    return {row["case"]: Verdict(**row["verdict"]) for row in rows}


def standing(verdict):
    if verdict is None:
        return "new"
    if verdict.faults:
        return "failed"
    return "unrunnable" if verdict.stock in ("does not run", "not installed") else "passed"


def cell(verdict):
    if standing(verdict) != "passed":
        return {"new": "not run", "failed": "FAILED", "unrunnable": "-"}[standing(verdict)]
    return (verdict.other_ranks or "one process") + ("" if verdict.stock == "exact" else "*")


def table(title, subjects, results):
    """For each backend, the subjects that reshard and those that do not. Cases that did not pass are left out."""
    headings = {}
    for backend, heading in HEADINGS.items():
        resharding, others = [], []
        for case in (case for subject in subjects for case in subject.cases() if case.backend == backend):
            if standing(verdict := results.get(case.name)) == "passed":
                name = re.sub("^(optim=|PEFT )", "", case.subject.name) + ("" if verdict.stock == "exact" else " (+)")
                refused = " (refused)" if verdict.other_ranks == "refused" else ""
                (resharding if verdict.other_ranks == "reshards" else others).append(name + refused)
        if resharding or others:
            headings.setdefault(("; ".join(resharding), "; ".join(others)), []).append(heading)
    lines = [[title, "Reshards", "Does not"], ["---"] * 3]
    lines += [[", ".join(alike), *cells] for cells, alike in headings.items()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def summary(results):
    verdicts = [results.get(case.name) for case in CASES]
    counts = Counter(map(standing, verdicts))
    resumed = sum(verdict is not None and verdict.stock in ("exact", "inexact") for verdict in verdicts)
    return (
        f"{len(CASES)} combinations: {counts['passed']} passed, {counts['failed']} failed, {counts['new']} were not "
        f"run, and stock cannot run {counts['unrunnable']} here. Stock resumes {resumed}."
    )


def report(case, verdict, verbose):
    print(f"{case.name}: {cell(verdict)} (stock: {verdict.stock}) {' '.join(verdict.note.split())[:200]}", flush=True)
    for fault in verdict.faults:
        print("   ", fault if verbose else " ".join(fault.split())[-300:], flush=True)


def main():
    arguments = parse_arguments()
    warnings.simplefilter("ignore")  # the libraries would repeat theirs in each rank of each run
    index, count = map(int, arguments.shard.split("/"))
    cases = CASES[index - 1 :: count]
    earlier = read_results(arguments.results)
    arguments.results.parent.mkdir(parents=True, exist_ok=True)
    for case in cases:
        wanted = arguments.only is None or standing(earlier.get(case.name)) in arguments.only
        if wanted and re.search(arguments.k, case.name):
            verdict = judge(case)
            report(case, verdict, arguments.verbose)
            with arguments.results.open("a") as file:
                file.write(json.dumps({"case": case.name, "verdict": dataclasses.asdict(verdict)}) + "\n")
    results = read_results(arguments.results)
    if not arguments.k:
        print(*(table(title, subjects, results) for title, subjects in GROUPS.items()), LEGEND, sep="\n\n")
    print(summary(results))
    return any(standing(results.get(case.name)) == "failed" for case in cases if re.search(arguments.k, case.name))


if __name__ == "__main__":
    sys.exit(main())
