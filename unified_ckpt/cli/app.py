"""The `unified-ckpt` command. Nothing here imports torch until there is work to do."""

import math
import os
import sys
from enum import Enum
from typing import Annotated

import typer

from unified_ckpt import __version__
from unified_ckpt.cli import printing
from unified_ckpt.cli.terminal import OTHER_ERROR, quick_exit, running, stop_on_signals
from unified_ckpt.conventions.sizes import SHARD_SIZE, parse_size
from unified_ckpt.errors import OptionError

DIFFERENT = 1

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


class Format(str, Enum):
    unified = "unified"
    universal = "universal"


class Keys(str, Enum):
    by_name = "name"
    by_index = "index"


_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}

_WHERE = "A checkpoint, or the run's folder for its latest. A path or a URL."
Path = Annotated[str, typer.Argument(help=_WHERE, show_default=False)]
Tag = Annotated[str | None, typer.Option("--tag", "-t", help="The checkpoint's folder inside the run's.")]
Part = Annotated[
    str | None, typer.Option(metavar="NAME", help="One of the checkpoint's further models, in place of the main one.")
]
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
def inspect(
    path: Path,
    ranks: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Also say whether and how it would resume on N ranks.")
    ] = None,
    tag: Tag = None,
    part: Part = None,
    config: Config = None,
    facts: Facts = None,
    as_json: Json = False,
) -> None:
    """Show the format, step, layout, optimizer and sizes, and what is absent, of each model."""
    with running(as_json, warnings=False):
        from unified_ckpt.cli import commands, forecast, inspection

        source = commands.open_checkpoint(path, tag=tag, part=part, config=config, facts=facts)
        report = inspection.inspect(source)
        if ranks is not None:
            report["resume"] = forecast.forecast(source, ranks)
    printing.show(report, as_json, printing.inspection)
    if ranks is not None and not report["resume"]["resumes"]:
        raise typer.Exit(OTHER_ERROR)


@app.command()
def verify(path: Path, tag: Tag = None, part: Part = None, facts: Facts = None, as_json: Json = False) -> None:
    """Check every checksum, and that the files cover every tensor, of each model."""
    with running(as_json) as bars:
        from unified_ckpt.cli import commands

        report = commands.verify(commands.open_checkpoint(path, tag=tag, part=part, facts=facts), bars)
    printing.show(report, as_json, printing.verdict)


@app.command()
def diff(
    first: Path,
    second: Path,
    tolerance: Annotated[float, typer.Option(min=0, help="Absolute differences up to this count as none.")] = 0.0,
    weights_only: Annotated[bool, typer.Option("--weights-only", help="Leave out the optimizer and the step.")] = False,
    part: Annotated[str | None, typer.Option(metavar="NAME", help="Compare only this part of both.")] = None,
    first_part: Annotated[str | None, typer.Option(metavar="NAME", help="Take this part of FIRST.")] = None,
    second_part: Annotated[str | None, typer.Option(metavar="NAME", help="Take this part of SECOND.")] = None,
    names: Names = None,
    config: Config = None,
    facts: Facts = None,
    as_json: Json = False,
) -> None:
    """Compare two checkpoints of any formats and layouts, tensor by tensor, and part by part."""
    with running(as_json) as bars:
        from unified_ckpt.cli import commands

        if math.isnan(tolerance):
            raise OptionError("Bad value nan for --tolerance: expected a number.")
        chosen = [part if own is None else own for own in (first_part, second_part)]
        a, b = (
            commands.open_checkpoint(path, part=name, config=config, facts=facts, names=names)
            for path, name in zip((first, second), chosen)
        )
        report = commands.diff(a, b, tolerance, weights_only, chosen == [None, None], bars)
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
    keys: Annotated[
        Keys, typer.Option(help="Index the optimizer file by parameter name, or as torch does.")
    ] = Keys.by_name,
    masters: Annotated[bool, typer.Option("--masters", help="Add the fp32 weights to the optimizer file.")] = False,
    dtype: Annotated[str | None, typer.Option(help="float32, bfloat16 or float16. By default, as trained.")] = None,
    max_shard_size: Annotated[
        str, typer.Option("--max-shard-size", "--max_shard_size", metavar="SIZE", help="Such as 500MB or 2GiB.")
    ] = SHARD_SIZE,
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
    part: Part = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Write one optimizer file, a model folder, or both."""
    with running(as_json) as bars:
        from unified_ckpt.cli import commands

        if optimizer is None and model is None:
            raise OptionError("Say what to write: --optimizer FILE, --model DIR, or both.")
        cast, shard_bytes = _dtype(dtype), _size(max_shard_size, "--max-shard-size")
        file = folder = None
        if optimizer is not None:
            file = commands.OptimizerExport(optimizer, keys.value, masters)
        if model is not None:
            folder = commands.ModelExport(model, cast, shard_bytes, with_frozen=not exclude_frozen)
            names = names or "transformers"
        source = commands.open_checkpoint(path, tag=tag, part=part, config=config, facts=facts, names=names, to="file")
        report = commands.export(source, file, folder, force, bars)
    printing.show(report, as_json, printing.exported)


@app.command()
def convert(
    source: Annotated[str | None, typer.Argument(help=_WHERE, show_default=False)] = None,
    destination: Annotated[str | None, typer.Argument(help="The folder to write.", show_default=False)] = None,
    to: Annotated[Format | None, typer.Option(help="The format to write. By default, unified.")] = None,
    zero_stage: Annotated[
        int | None,
        typer.Option(min=1, max=3, help="With --to universal: the stage of a job on DeepSpeed 0.20.3 or older."),
    ] = None,
    allow_no_optimizer: Annotated[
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
    part: Part = None,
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
    with running(as_json) as bars:
        from unified_ckpt.cli import commands

        options = commands.shrinking(precision, masters=not no_masters)
        paths = [path for path in (input_folder, source, destination, output_folder) if path is not None]
        if len(paths) != 2:
            raise OptionError(f"Expected a checkpoint to read and a folder to write, got {len(paths)} paths.")
        target = to or (Format.unified if output_folder is None else Format.universal)
        if target is Format.universal and (options.optimizer_precision != "exact" or no_masters):
            raise OptionError(
                "The universal format is always exact. Leave out the flags that shrink, or --to universal."
            )
        if target is Format.unified and zero_stage is not None:
            raise OptionError("The unified format loads at any stage. Leave out --zero-stage, or pass --to universal.")
        opened = commands.open_checkpoint(
            paths[0], tag=tag, part=part, config=config, facts=facts, names=names, to=target.value
        )
        if target is Format.universal:
            report = commands.to_universal(opened, paths[1], allow_no_optimizer, zero_stage, force, bars)
        else:
            report = commands.to_unified(opened, paths[1], allow_no_optimizer, options, force, bars)
    printing.show(report, as_json, printing.converted)


@app.command()
def clean(
    path: Annotated[str, typer.Argument(help="A run's folder, or one checkpoint's. A path or a URL.")],
    yes: Annotated[bool, typer.Option("--yes", help="Remove them. No job may be saving here.")] = False,
    as_json: Json = False,
) -> None:
    """List what unfinished saves have left behind. Committed checkpoints are never touched."""
    with running(as_json):
        from unified_ckpt.cli import commands

        report = commands.clean(path, delete=yes)
    printing.show(report, as_json, printing.leftovers)


@app.command()
def selftest(
    folder: Annotated[str, typer.Option(metavar="DIR", help="Where your job will save: a path or a URL.")],
    size: Annotated[str, typer.Option("--size", metavar="SIZE", help="Of each of the three checkpoints.")] = "200MB",
    timeout: Annotated[str, typer.Option(metavar="SECONDS", help="How long to wait for a rank or the disk.")] = "120",
    node_local: Annotated[bool, typer.Option("--node-local", help="Each node has its own disk at DIR.")] = False,
    as_json: Json = False,
) -> None:
    """Prove saving, resuming and gathering on this cluster: torchrun ... -m unified_ckpt selftest --folder DIR"""
    with running(as_json):
        from unified_ckpt.options import Options
        from unified_ckpt.selftest import supervisor

        passed = supervisor.selftest(
            folder,
            checkpoint_bytes=_size(size, "--size"),
            timeout=Options().updated({"timeout": timeout}, "the flags").timeout,
            node_local=node_local,
            as_json=as_json,
        )
    # A normal exit would wait for any thread or worker that is stuck on a dead disk or device.
    os._exit(0 if passed else DIFFERENT)


def main() -> None:
    stop_on_signals()
    with quick_exit():
        # DeepSpeed's launcher puts this before the command, and sets LOCAL_RANK too.
        app(sys.argv[2:] if sys.argv[1:] and sys.argv[1].startswith("--local_rank=") else None, "unified-ckpt")


def _dtype(text: str | None) -> str | None:
    name = text and _DTYPES.get(text.lower(), text.lower().removeprefix("torch."))
    if name not in (None, *_DTYPES.values()):
        raise OptionError(f"Bad value {text!r} for --dtype: expected float32, bfloat16 or float16.")
    return name


def _size(text: str, flag: str) -> int:
    try:
        return parse_size(text)
    except ValueError:
        raise OptionError(f"Bad value {text!r} for {flag}: expected a size such as 500MB or 2GiB.") from None
