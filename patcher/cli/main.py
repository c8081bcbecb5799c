"""The commands. torch is imported only once a command needs it."""

import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

import typer
from typer import Argument, Option

from patcher.cli.dependencies import isolated
from patcher.cli.job import Job, make_job
from patcher.cli.jobs import cached_check, run_jobs, set_options
from patcher.cli.output import Output
from patcher.errors import UsageError
from patcher.report.progress import step
from patcher.report.summary import Report
from patcher.sources.options import DECLARED, taking

app = typer.Typer(
    help="Convert PyTorch models to ncnn through pnnx, and prove that the result matches.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_REPEATS_IN_VERIFY = 3


_KINDS = "A .pt, .pt2 or .onnx file, file.py:name, package.module:name, hf:NAME[@REV] or timm:NAME"
_PNNX_HELP = "pnnx's own arguments, such as 'inputshape=[1,3,224,224]' and fp16=0."

Model = Annotated[str, Argument(metavar="MODEL", help=f"{_KINDS}.")]
ModelOrProject = Annotated[
    str | None, Argument(metavar="[MODEL]", help=f"{_KINDS}. By default, those in pyproject.toml.")
]
Settings = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help=_PNNX_HELP)]
AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]
GitHub = Annotated[bool, Option("--github", help="Print findings as GitHub annotations too.")]


def _command(names: str) -> Callable[[Callable[..., None]], Any]:
    """With these options, and the limits on inputs."""

    def annotation_of(name: str) -> Any:
        about = DECLARED[name]
        flags = filter(None, (about["short"], f"--{name.replace('_', '-')}"))
        option = Option(*flags, metavar=about["metavar"], help=about["help"], show_default=False)
        kind = about["kind"].on_command_line
        return Annotated[kind | None, option]

    return lambda f: app.command()(taking(f"{names} max_elements max_rank", annotation_of)(f))


def _work() -> ModuleType:
    step("Loading the model")
    from patcher.cli import work

    return work


@_command(" ".join(name for name in DECLARED if name not in ("max_elements", "max_rank")))
def convert(
    model: ModelOrProject = None,
    settings: Settings = None,
    github: GitHub = False,
    as_json: AsJson = False,
    **given: Any,
) -> None:
    """Convert a model, prove the result in ncnn, and write the files."""
    with Output(as_json, github) as shown:
        run_jobs(model, settings, given, shown, lambda job: _work().convert_job(job))


@_command(
    "task choices generation until max_count target limit report tolerance disable "
    "trust_remote_code"
)
def check(
    model: ModelOrProject = None,
    settings: Settings = None,
    no_cache: Annotated[bool, Option("--no-cache", help="Check even if nothing changed.")] = False,
    github: GitHub = False,
    as_json: AsJson = False,
    **given: Any,
) -> None:
    """Find wrong shapes, operators with no conversion and frozen values, without running pnnx."""
    work = (lambda job: _work().check_job(job)) if no_cache else cached_check
    with Output(as_json, github) as shown:
        run_jobs(model, settings, given, shown, work)


@_command("trust_remote_code")
def shapes(model: Model, settings: Settings = None, as_json: AsJson = False, **given: Any) -> None:
    """Fill in each ? of inputshape, and say what the model allows along each axis."""
    with Output(as_json) as shown, isolated(None):
        job = make_job(model, settings or [], set_options(given))
        shown.add_result(*_work().shapes_job(job))


@_command("profile target limit report tolerance repeat timeout trust_remote_code")
def verify(
    model: Model,
    ncnn: Annotated[Path, Option(metavar="FILE.param", help="The graph, with its .bin beside it.")],
    settings: Settings = None,
    github: GitHub = False,
    as_json: AsJson = False,
    **given: Any,
) -> None:
    """Judge ncnn files made by any route, and find the first layer that diverges."""
    given = {"repeat": _REPEATS_IN_VERIFY, **set_options(given)}
    with Output(as_json, github) as shown:
        run_jobs(model, settings, given, shown, lambda job: _work().verify_job(job, ncnn))


@_command("target limit tolerance")
def onnx(
    model: Annotated[str, Argument(metavar="IN.onnx")],
    out: Annotated[Path, Argument(metavar="OUT.onnx")],
    settings: Settings = None,
    scan_method: Annotated[
        str, Option(metavar="NAME", help="chunked, pairwise or log.")
    ] = "chunked",
    chunk_size: Annotated[int | None, Option(metavar="T", help="Steps in a chunk.")] = None,
    stub_scan: Annotated[
        bool, Option("--stub-scan", help="Make the scans identities, for timing only.")
    ] = False,
    as_json: AsJson = False,
    **given: Any,
) -> None:
    """Rewrite an ONNX file's scans and Einsums as plain operators, and verify the result."""

    def rewrite(job: Job) -> Report:
        return _work().onnx_job(job, out, scan_method, chunk_size, stub_scan)

    with Output(as_json) as shown:
        run_jobs(model, settings, given, shown, rewrite)


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    script: Annotated[Path, Argument(metavar="SCRIPT.py")],
    arguments: Annotated[list[str] | None, Argument(metavar="[ARGS]...")] = None,
    as_json: AsJson = False,
) -> None:
    """Run an unchanged export script, with torch.jit.trace and pnnx.export replaced."""
    with Output(as_json) as shown:
        from patcher.cli.run import run_script

        run_script(script, arguments or [], shown)


Stem = Annotated[str, Argument(metavar="STEM", help="The stem of files made with --task generate.")]
Images = Annotated[list[Path] | None, Option(metavar="FILE", help="Show the model this picture.")]
MostTokens = Annotated[
    int | None, Option(metavar="N", help="The most tokens to make, by default 400.")
]
Beams = Annotated[int | None, Option(metavar="N", help="How many beams, by default the model's.")]
Temperature = Annotated[float | None, Option(help="Sample at this temperature, unless it is 0.")]
TopK = Annotated[int | None, Option(metavar="N", help="Sample among the N likeliest tokens.")]
TopP = Annotated[float | None, Option(help="Sample within this probability.")]
Seed = Annotated[int | None, Option(min=0, help="Make sampling repeatable.")]
Threads = Annotated[int | None, Option(metavar="N", min=1, help="How many threads ncnn uses.")]
_SETTINGS = "language", "max_new_tokens", "num_beams", "temperature", "top_k", "top_p", "seed"


@app.command()
def generate(
    stem: Stem,
    text: Annotated[str | None, Argument(metavar="[TEXT]")] = None,
    image: Images = None,
    audio: Annotated[Path | None, Option(metavar="FILE", help="Transcribe this sound.")] = None,
    language: Annotated[str | None, Option(help="The sound's language, if it is known.")] = None,
    timestamps: Annotated[bool, Option("--timestamps", help="Say when each part is said.")] = False,
    max_new_tokens: MostTokens = None,
    num_beams: Beams = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    seed: Seed = None,
    raw: Annotated[bool, Option("--raw", help="Leave out the chat template.")] = False,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Stream a converted model's answer to a text and pictures, or its transcript of a sound."""
    given = {name: x for name, x in set_options(locals()).items() if name in _SETTINGS}
    with Output(as_json) as shown:
        from patcher.cli.generating import generate_text, list_segments, opened, settings_from

        if (text is None) == (audio is None) or (image and audio) or (timestamps and not audio):
            raise UsageError("give either a text, with any --image, or --audio FILE")
        model, options, start = opened(stem, threads), settings_from(given), time.perf_counter()
        if audio and timestamps:
            list_segments(model, audio, options, shown)
        elif audio:
            generate_text(model, model.stream_sound(audio, **options), None, shown, start)
        else:
            ids = model.stream_text(text or "", raw, image or (), **options)
            generate_text(model, ids, options["max_new_tokens"], shown, start)


@app.command()
def chat(
    stem: Stem,
    system: Annotated[str | None, Option(metavar="TEXT", help="The system message.")] = None,
    image: Images = None,
    max_new_tokens: MostTokens = None,
    num_beams: Beams = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    seed: Seed = None,
    threads: Threads = None,
) -> None:
    """Hold a conversation, a line for each turn. `/image FILE` adds a picture to the next one."""
    given = {name: x for name, x in set_options(locals()).items() if name in _SETTINGS}
    with Output(False) as shown:
        from patcher.cli.generating import converse, opened, settings_from

        converse(opened(stem, threads), system, image or (), settings_from(given), shown)


@app.command()
def predict(
    stem: Annotated[str, Argument(metavar="STEM", help="The stem of converted files.")],
    given: Annotated[str, Argument(metavar="FILE_OR_TEXT", help="A picture, a sound or a text.")],
    threshold: Annotated[float, Option(min=0, max=1, help="The least score of a box.")] = 0.5,
    draw: Annotated[Path | None, Option(metavar="FILE", help="Draw the boxes or the mask.")] = None,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Run converted files on one input, and print its labels, boxes or vectors."""
    with Output(as_json) as shown:
        from patcher.cli import predicting

        shown.add_result(*predicting.predict(stem, given, threshold, draw, threads))


@app.command()
def bench(
    stem: Annotated[str, Argument(metavar="STEM", help="The stem of converted files.")],
    target: Annotated[
        list[str] | None, Option(metavar="NAME", help="A device, such as adb or ssh://pi.")
    ] = None,
    threads: Annotated[
        list[int] | None,
        Option(metavar="N", min=1, help="How many threads, by default one and then all."),
    ] = None,
    runs: Annotated[int, Option(metavar="N", min=1, help="Timed runs, after two to warm up.")] = 10,
    report: Annotated[
        Path | None, Option(metavar="FILE.html", help="Also write a page with a chart.")
    ] = None,
    timeout: Annotated[
        float, Option(metavar="SECONDS", min=0, help="The most time for each measurement.")
    ] = 600,
    as_json: AsJson = False,
) -> None:
    """Measure load time, latency, peak memory and the time by module, here or on a device."""
    with Output(as_json) as shown:
        from patcher.cli.benching import bench
        from patcher.toolchain.files import require_writable

        require_writable([report] if report else [])
        found = bench(stem, target or (), threads or (), runs, timeout)
        if report:
            report.parent.mkdir(parents=True, exist_ok=True)
            report.write_text(found.page(Path(stem).name), encoding="utf-8")
        rows = [each.as_json() for each in found.measurements]
        shown.add_result({"run": found.run, "measurements": rows}, str(found))


@app.command()
def patches(as_json: AsJson = False) -> None:
    """List every rule and module patch, with its reason."""
    with Output(as_json) as shown:
        from patcher.cli.patches import list_patches

        list_patches(shown)


@app.command("setup-arm")
def setup_arm(as_json: AsJson = False) -> None:
    """Set up the emulator for --target ncnn-arm, in your cache folder."""
    with Output(as_json) as shown:
        from patcher.devices.emulator import set_up

        folder = set_up()
        shown.add_result({"folder": folder}, f"The emulator is in {folder}")


def main() -> None:
    app(prog_name="pnnx-patcher")
