"""The commands. torch is imported only once a command needs it."""

from pathlib import Path
from types import ModuleType
from typing import Annotated

import typer
from typer import Argument, Option

from patcher.cli import parameters as p
from patcher.cli.dependencies import isolated
from patcher.cli.job import Job, make_job
from patcher.cli.jobs import cached_check, run_jobs, set_options
from patcher.cli.output import Output
from patcher.report.summary import Report

app = typer.Typer(
    help="Convert PyTorch models to ncnn through pnnx, and prove that the result matches.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_REPEATS_IN_VERIFY = 3


def _work(job: Job) -> ModuleType:
    job.spec.on_step("Loading the model")
    from patcher.cli import work

    return work


@app.command()
def convert(
    model: p.ModelOrProject = None,
    settings: p.Settings = None,
    output: p.Folder = None,
    onnx: Annotated[bool, Option("--onnx", help="Also write the patched model as ONNX.")] = False,
    cpp: Annotated[bool, Option("--cpp", help="Also write a C++ header and a program.")] = False,
    task: p.Task = None,
    generation: p.Generation = None,
    state: p.State = None,
    until: p.Until = None,
    max_count: p.MaxCount = None,
    profile: p.Profile = False,
    quantize: Annotated[
        str | None, Option(metavar="int8|int4", help="Store the weights so.")
    ] = None,
    calibration: Annotated[
        Path | None, Option(metavar="PATH", help="A folder of images or sounds, a text or an .npz.")
    ] = None,
    max_loss: Annotated[
        float | None, Option(metavar="X", help="Allow X times the usual loss from quantising.")
    ] = None,
    mean: Annotated[
        str | None, Option(metavar="R,G,B", help="Of the model's pictures, from 0 to 1.")
    ] = None,
    std: Annotated[str | None, Option(metavar="R,G,B", help="Of the model's pictures.")] = None,
    target: p.Targets = None,
    limit: p.Limits = None,
    report: p.Html = None,
    tolerance: p.Tolerance = None,
    repeat: p.Repeat = None,
    timeout: p.Timeout = None,
    disable: p.Disable = None,
    max_elements: p.MaxElements = None,
    max_rank: p.MaxRank = None,
    trust_remote_code: p.Trust = False,
    github: p.GitHub = False,
    as_json: p.AsJson = False,
) -> None:
    """Convert a model, prove the result in ncnn, and write the files."""
    given = set_options(locals())
    with Output(as_json, github) as shown:
        run_jobs(given, shown, lambda job: _work(job).convert_job(job))


@app.command()
def check(
    model: p.ModelOrProject = None,
    settings: p.Settings = None,
    task: p.Task = None,
    generation: p.Generation = None,
    until: p.Until = None,
    max_count: p.MaxCount = None,
    target: p.Targets = None,
    limit: p.Limits = None,
    report: p.Html = None,
    tolerance: p.Tolerance = None,
    disable: p.Disable = None,
    no_cache: Annotated[bool, Option("--no-cache", help="Check even if nothing changed.")] = False,
    max_elements: p.MaxElements = None,
    max_rank: p.MaxRank = None,
    trust_remote_code: p.Trust = False,
    github: p.GitHub = False,
    as_json: p.AsJson = False,
) -> None:
    """Find wrong shapes, operators with no conversion and frozen values, without running pnnx."""
    given = set_options(locals())
    with Output(as_json, github) as shown:
        run_jobs(
            given, shown, (lambda job: _work(job).check_job(job)) if no_cache else cached_check
        )


@app.command()
def shapes(
    model: p.Model,
    settings: p.Settings = None,
    max_elements: p.MaxElements = None,
    max_rank: p.MaxRank = None,
    trust_remote_code: p.Trust = False,
    as_json: p.AsJson = False,
) -> None:
    """Fill in each ? of inputshape, and say what the model allows along each axis."""
    given = set_options(locals())
    with Output(as_json) as shown, isolated(None):
        job = make_job(settings or [], given)
        shown.add_result(*_work(job).shapes_job(job))


@app.command()
def verify(
    model: p.Model,
    ncnn: Annotated[Path, Option(metavar="FILE.param", help="With its .bin beside it.")],
    settings: p.Settings = None,
    profile: p.Profile = False,
    target: p.Targets = None,
    limit: p.Limits = None,
    report: p.Html = None,
    tolerance: p.Tolerance = None,
    repeat: p.Repeat = _REPEATS_IN_VERIFY,
    timeout: p.Timeout = None,
    max_elements: p.MaxElements = None,
    max_rank: p.MaxRank = None,
    trust_remote_code: p.Trust = False,
    github: p.GitHub = False,
    as_json: p.AsJson = False,
) -> None:
    """Judge ncnn files made by any route, and find the first layer that diverges."""
    given = set_options(locals())
    with Output(as_json, github) as shown:
        run_jobs(given, shown, lambda job: _work(job).verify_job(job, ncnn))


@app.command()
def onnx(
    model: Annotated[str, Argument(metavar="IN.onnx")],
    out: Annotated[Path, Argument(metavar="OUT.onnx")],
    settings: p.Settings = None,
    scan_method: Annotated[
        str, Option(metavar="NAME", help="chunked, pairwise or log.")
    ] = "chunked",
    chunk_size: Annotated[int | None, Option(metavar="T", help="Steps in a chunk.")] = None,
    stub_scan: Annotated[
        bool, Option("--stub-scan", help="Make the scans identities, for timing only.")
    ] = False,
    target: p.Targets = None,
    limit: p.Limits = None,
    tolerance: p.Tolerance = None,
    max_elements: p.MaxElements = None,
    max_rank: p.MaxRank = None,
    as_json: p.AsJson = False,
) -> None:
    """Rewrite an ONNX file's scans and Einsums as plain operators, and verify the result."""
    given = set_options(locals())

    def rewrite(job: Job) -> Report:
        return _work(job).onnx_job(job, out, scan_method, chunk_size, stub_scan)

    with Output(as_json) as shown:
        run_jobs(given, shown, rewrite)


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    script: Annotated[Path, Argument(metavar="SCRIPT.py")],
    arguments: Annotated[list[str] | None, Argument(metavar="[ARGS]...")] = None,
    as_json: p.AsJson = False,
) -> None:
    """Run an unchanged export script, with torch.jit.trace and pnnx.export replaced."""
    with Output(as_json) as shown:
        from patcher.cli.run import run_script

        run_script(script, arguments or [], shown)


@app.command()
def generate(
    stem: Annotated[str, Argument(metavar="STEM", help="Of files made with --task generate.")],
    text: Annotated[str | None, Argument(metavar="[TEXT]")] = None,
    audio: Annotated[Path | None, Option(metavar="FILE", help="Transcribe this sound.")] = None,
    language: Annotated[str | None, Option(help="Of the sound. By default it is detected.")] = None,
    max_new_tokens: Annotated[int | None, Option(metavar="N", help="By default, 400.")] = None,
    temperature: Annotated[float | None, Option(help="Sample; 0 takes the likeliest.")] = None,
    top_k: Annotated[int | None, Option(metavar="N", help="Sample among so many.")] = None,
    top_p: Annotated[float | None, Option(help="Sample within this probability.")] = None,
    seed: Annotated[int | None, Option(min=0, help="Make sampling repeatable.")] = None,
    raw: Annotated[bool, Option("--raw", help="Leave out the chat template.")] = False,
    threads: Annotated[int | None, Option(metavar="N", min=1, help="For ncnn.")] = None,
    as_json: p.AsJson = False,
) -> None:
    """Stream a converted model's answer to a text, or its transcript of a sound."""
    given = set_options(locals())
    names = "language", "max_new_tokens", "temperature", "top_k", "top_p", "seed"
    with Output(as_json) as shown:
        from patcher.cli.generating import generate_text, opened

        options = {name: given[name] for name in names if name in given}
        generate_text(opened(stem, text, audio, threads), text, audio, raw, options, shown)


@app.command()
def patches(as_json: p.AsJson = False) -> None:
    """List every rule and module patch, with its reason."""
    with Output(as_json) as shown:
        from patcher.cli.patches import list_patches

        list_patches(shown)


@app.command("setup-arm")
def setup_arm(as_json: p.AsJson = False) -> None:
    """Set up the emulator for --target ncnn-arm, in your cache folder."""
    with Output(as_json) as shown:
        from patcher.toolchain.emulator import set_up

        folder = set_up(shown.step)
        shown.add_result({"folder": folder}, f"The emulator is in {folder}")


def main() -> None:
    app(prog_name="pnnx-patcher")
