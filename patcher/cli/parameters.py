"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from patcher.targets.profiles import target_names

_KINDS = "A .pt, .pt2 or .onnx file, file.py:name, package.module:name, hf:NAME[@REV] or timm:NAME"

Model = Annotated[str, Argument(metavar="MODEL", help=f"{_KINDS}.")]
ModelOrProject = Annotated[
    str | None, Argument(metavar="[MODEL]", help=f"{_KINDS}. By default, those in pyproject.toml.")
]
Settings = Annotated[
    list[str] | None,
    Argument(
        metavar="[KEY=VALUE]...",
        help="pnnx's own arguments, such as 'inputshape=[1,3,224,224]' and fp16=0.",
    ),
]
Folder = Annotated[
    Path | None, Option("-o", "--output", metavar="DIR", help="By default, beside the model file.")
]
Targets = Annotated[
    list[str] | None, Option(metavar="NAME", help=f"Check for {', '.join(target_names())}.")
]
Limits = Annotated[
    list[str] | None, Option(metavar="KEY=VALUE", help="Change a target's limit: image_width=8192.")
]
Task = Annotated[
    str | None, Option(metavar="generate", help="Export a language or speech model with its cache.")
]
Generation = Annotated[
    list[str] | None, Option(metavar="KEY=VALUE", help="Change a generation setting: num_beams=1.")
]
State = Annotated[
    list[str] | None, Option(metavar="IN=OUT", help="That output is the next call's input.")
]
Until = Annotated[
    list[str] | None, Option(metavar="MODULE", help="End the model at these submodules' outputs.")
]
MaxCount = Annotated[
    int | None, Option(metavar="N", help="The most that a size which follows values can be.")
]
Profile = Annotated[bool, Option("--profile", help="Show where the time goes in ncnn.")]
Tolerance = Annotated[
    float | None, Option(help="The error allowed, as a share of each output's scale.")
]
Timeout = Annotated[float | None, Option(help="Seconds that pnnx, and ncnn, may each take.")]
Disable = Annotated[list[str] | None, Option(metavar="NAME", help="Turn off a patch.")]
Repeat = Annotated[
    int | None, Option(metavar="N", help="Run N times, on one thread and on several, and compare.")
]
Html = Annotated[Path | None, Option(metavar="FILE.html", help="Also write the result as a page.")]
MaxElements = Annotated[int | None, Option(metavar="N", help="The largest input to accept.")]
MaxRank = Annotated[int | None, Option(metavar="N", help="The most axes that an input may have.")]
Trust = Annotated[bool, Option("--trust-remote-code", help="Let an hf: model run its own code.")]
AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]
GitHub = Annotated[bool, Option("--github", help="Print findings as GitHub annotations too.")]
