"""The `unified-ckpt` command. Nothing here imports torch until there is work to do."""

import gc
import json
import logging
import math
import os
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum
from typing import Annotated, Any

import typer
from rich import progress
from rich.console import Console

from unified_ckpt import __version__, errors
from unified_ckpt.cli import printing
from unified_ckpt.errors import OptionError, log

DIFFERENT = 1
# Any other error of the package gives 5.
EXIT_CODES = {
    OptionError: 2,
    errors.CheckpointNotFoundError: 3,
    errors.CorruptCheckpointError: 4,
    errors.StorageError: 6,
}
_interrupted = threading.Event()

app = typer.Typer(
    help="Inspect, verify, compare, export and convert checkpoints: unified, DeepSpeed, DCP, Transformers, "
    "Megatron-DeepSpeed and InternLM. No GPU or process group is needed.",
    epilog="Exit codes: 0 done, 1 the checkpoints differ or the selftest failed, 2 bad arguments, 3 not found, "
    "4 damaged, 5 unsupported or mismatched, 6 storage error.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
Format = Enum("Format", {name: name for name in ("unified", "universal")}, type=str)  # type: ignore[misc]
Keys = Enum("Keys", {name: name for name in ("name", "index")}, type=str)  # type: ignore[misc]
_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}

_WHERE = "A checkpoint, or the run's folder for its latest. A path or a URL."
Path = Annotated[str, typer.Argument(help=_WHERE, show_default=False)]
Tag = Annotated[str | None, typer.Option("--tag", "-t", help="The checkpoint's folder inside the run's.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result, or the error, as one JSON object.")]
Force = Annotated[bool, typer.Option("--force", "-f", help="Replace an earlier output.")]
Config = Annotated[
    str | None, typer.Option(metavar="DIR", help="The folder with the model's config.json, if it is not beside PATH.")
]
Names = Annotated[
    str | None,
    typer.Option(metavar="transformers", help="Give a Megatron-DeepSpeed or InternLM model Transformers' names."),
]
Facts = Annotated[
    list[str] | None,
    typer.Option("--fact", metavar="NAME=VALUE", help="What the files do not record. An error names each one needed."),
]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"unified-ckpt {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None: ...


@app.command()
def inspect(path: Path, tag: Tag = None, config: Config = None, facts: Facts = None, as_json: Json = False) -> None:
    """Show the format, step, layout, optimizer and sizes, and what is absent."""
    with _session(as_json, warnings=False) as (commands, _):
        report = commands.inspect(_open(path, tag, config, facts))
    printing.show(report, as_json, printing.inspection)


@app.command()
def verify(path: Path, tag: Tag = None, facts: Facts = None, as_json: Json = False) -> None:
    """Check every checksum, and that the files cover every tensor."""
    with _session(as_json) as (commands, bars):
        report = commands.verify(_open(path, tag, None, facts), bars)
    printing.show(report, as_json, printing.verdict)


@app.command()
def diff(
    first: Path,
    second: Path,
    tolerance: Annotated[float, typer.Option(min=0, help="Absolute differences up to this count as none.")] = 0.0,
    weights_only: Annotated[bool, typer.Option("--weights-only", help="Leave out the optimizer and the step.")] = False,
    names: Names = None,
    config: Config = None,
    facts: Facts = None,
    as_json: Json = False,
) -> None:
    """Compare two checkpoints of any formats and layouts, tensor by tensor."""
    with _session(as_json) as (commands, bars):
        if math.isnan(tolerance):
            raise OptionError("Bad value nan for --tolerance: expected a number.")
        a, b = (_open(path, None, config, facts, names) for path in (first, second))
        report = commands.diff(a, b, tolerance, weights_only, bars)
    printing.show(report, as_json, printing.differences)
    raise typer.Exit(0 if report["equal"] else DIFFERENT)


@app.command()
def export(
    path: Path,
    optimizer: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write one optimizer file: .pt or .safetensors.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="DIR", help="Write a folder that Transformers or PEFT opens.")
    ] = None,
    keys: Annotated[Keys, typer.Option(help="Index the optimizer file by parameter name, or as torch does.")] = Keys[
        "name"
    ],
    masters: Annotated[bool, typer.Option("--masters", help="Add the fp32 weights to the optimizer file.")] = False,
    dtype: Annotated[str | None, typer.Option(help="float32, bfloat16 or float16. By default, as trained.")] = None,
    max_shard_size: Annotated[
        str, typer.Option("--max-shard-size", "--max_shard_size", metavar="SIZE", help="Such as 500MB or 2GiB.")
    ] = "5GB",
    exclude_frozen: Annotated[
        bool,
        typer.Option(
            "--exclude-frozen-parameters", "--exclude_frozen_parameters", help="Write trained weights and buffers only."
        ),
    ] = False,
    names: Names = None,
    config: Config = None,
    facts: Facts = None,
    tag: Tag = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Write one optimizer file, a model folder, or both."""
    with _session(as_json) as (commands, bars):
        if optimizer is None and model is None:
            raise OptionError("Say what to write: --optimizer FILE, --model DIR, or both.")
        cast, shard_bytes = _dtype(dtype), _size(max_shard_size, "--max-shard-size")
        source = _open(path, tag, config, facts, names or (None if model is None else "transformers"), "file")
        report: dict[str, Any] = {}
        # The optimizer file may be meant to lie in the model's folder, which must not exist before.
        write_optimizer = optimizer is not None and commands.export_optimizer(
            source, optimizer, keys.value, masters, force
        )
        if model is not None:
            report |= commands.export_model(source, model, cast, shard_bytes, not exclude_frozen, force, bars)
        if write_optimizer:
            report |= write_optimizer(bars)
    printing.show(
        report, as_json, lambda report: (f"Wrote {report[key]}" for key in ("model", "optimizer") if key in report)
    )


@app.command()
def convert(
    source: Annotated[str | None, typer.Argument(help=_WHERE, show_default=False)] = None,
    destination: Annotated[str | None, typer.Argument(help="The folder to write.", show_default=False)] = None,
    to: Annotated[Format | None, typer.Option(help="The format to write. By default, unified.")] = None,
    zero_stage: Annotated[
        int | None,
        typer.Option(min=1, max=3, help="With --to universal: the stage of a job on DeepSpeed 0.20.3 or older."),
    ] = None,
    weights_only: Annotated[
        bool, typer.Option("--allow-no-optimizer", help="Go on if the optimizer state is lost or has no names.")
    ] = False,
    precision: Annotated[
        str,
        typer.Option(
            "--optimizer-precision", "--optimizer_precision", metavar="exact|bf16|int8|int4", help="Round the moments."
        ),
    ] = "exact",
    no_masters: Annotated[
        bool, typer.Option("--no-master-weights", help="Store the weights in training precision only.")
    ] = False,
    names: Names = None,
    config: Config = None,
    facts: Facts = None,
    tag: Tag = None,
    force: Force = False,
    as_json: Json = False,
    input_folder: Annotated[str | None, typer.Option("--input_folder", help="As for ds_to_universal: SOURCE.")] = None,
    output_folder: Annotated[
        str | None, typer.Option("--output_folder", help="DESTINATION, with --to universal by default.")
    ] = None,
    _extract: Annotated[int, typer.Option("--num_extract_workers", hidden=True)] = 0,
    _merge: Annotated[int, typer.Option("--num_merge_workers", hidden=True)] = 0,
    _ignored: Annotated[
        bool, typer.Option("--keep_temp_folder", "--no_strict", "--inject_missing_state", hidden=True)
    ] = False,
) -> None:
    """Rewrite a checkpoint in the unified format, smaller if asked, or for stock DeepSpeed. Resuming needs neither."""
    with _session(as_json) as (commands, bars):
        shrinking = {"optimizer_precision": precision, "save_master_weights": not no_masters}
        options = commands.Options().updated(shrinking, "the flags")
        paths = [path for path in (input_folder, source, destination, output_folder) if path is not None]
        if len(paths) != 2:
            raise OptionError(f"Expected a checkpoint to read and a folder to write, got {len(paths)} paths.")
        universal = to.value == "universal" if to else output_folder is not None
        opened = _open(paths[0], tag, config, facts, names, "universal" if universal else "unified")
        report = commands.convert(opened, paths[1], universal, zero_stage, weights_only, options, force, bars)
    printing.show(
        report, as_json, lambda report: [f"Wrote {report['path']} ({report['format']}) from {report['source']}"]
    )


@app.command()
def selftest(
    folder: Annotated[str, typer.Option(metavar="DIR", help="Where your job will save: a path or a URL.")],
    size: Annotated[str, typer.Option("--size", metavar="SIZE", help="Of each of the three checkpoints.")] = "200MB",
    timeout: Annotated[str, typer.Option(metavar="SECONDS", help="How long to wait for a rank or the disk.")] = "120",
    node_local: Annotated[bool, typer.Option("--node-local", help="Each node has its own disk at DIR.")] = False,
    as_json: Json = False,
) -> None:
    """Prove saving, resuming and gathering on this cluster: torchrun ... -m unified_ckpt selftest --folder DIR"""
    with _session(as_json) as (commands, _):
        from unified_ckpt.selftest import supervisor

        passed = supervisor.selftest(
            folder,
            checkpoint_bytes=_size(size, "--size"),
            timeout=commands.Options().updated({"timeout": timeout}, "the flags").timeout,
            node_local=node_local,
            as_json=as_json,
        )
    # A normal exit would wait for any thread or worker that is stuck on a dead disk or device.
    os._exit(0 if passed else DIFFERENT)


def main() -> None:
    def stop(number: int, frame: Any) -> None:
        _interrupted.set()
        sys.exit(128 + number)  # unwinds, which removes what was half written

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    app(prog_name="unified-ckpt")


def _open(path: str, tag: str | None, config: str | None, given: list[str] | None, *target: str | None) -> Any:
    from unified_ckpt.importers.translation import prepared
    from unified_ckpt.manager.search import open_source

    facts = {name.strip().replace("-", "_"): value for name, _, value in (fact.partition("=") for fact in given or ())}
    return prepared(open_source(path, tag, facts | ({} if config is None else {"config": config})), *target)


@contextmanager
def _session(as_json: bool, warnings: bool = True) -> Iterator[tuple[Any, Callable[[str, int], Any]]]:
    """The commands and a maker of progress bars. Warnings go to stderr, and errors become exit codes."""
    # Collecting garbage among torch's imports, and again at exit, takes a fifth of a short command.
    gc.disable()
    from unified_ckpt.cli import commands

    gc.freeze()
    gc.enable()

    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    columns = progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn()
    display = progress.Progress(
        "{task.description}", *columns, console=console, transient=True, disable=not console.is_terminal
    )
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: console.print(f"warning: {record.getMessage()}") if warnings else None  # type: ignore[method-assign]

    def bars(label: str, total: int) -> Callable[[int], None]:
        task = display.add_task(label, total=total)

        def advance(count: int) -> None:
            if _interrupted.is_set():
                raise KeyboardInterrupt  # stops the threads that are still reading and writing
            display.advance(task, count)

        return advance

    log.addHandler(handler)
    try:
        with display:
            yield commands, bars
    except errors.CheckpointError as error:
        code = next((code for kind, code in EXIT_CODES.items() if isinstance(error, kind)), 5)
        if as_json:
            print(json.dumps({"error": type(error).__name__, "message": str(error), "exit_code": code}))
        else:
            console.print(f"{type(error).__name__}: {error}")
        raise typer.Exit(code) from None
    finally:
        log.removeHandler(handler)


def _dtype(text: str | None) -> str | None:
    name = text and _DTYPES.get(text.lower(), text.lower().removeprefix("torch."))
    if name not in (None, *_DTYPES.values()):
        raise OptionError(f"Bad value {text!r} for --dtype: expected float32, bfloat16 or float16.")
    return name


def _size(text: str, flag: str) -> int:
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", text.lower())
    size = int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")) if match else 0
    if size < 1:
        raise OptionError(f"Bad value {text!r} for {flag}: expected a size such as 500MB or 2GiB.")
    return size
