"""The reference of the operators, from the rules, and of the models, from the scoreboard."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import onnx

from patcher.lowering.native import NATIVE
from patcher.lowering.rules import ALIAS, load_rules
from patcher.onnx.integer_operators import FORMS
from patcher.onnx.operators import load_readers
from patcher.onnx.operators.registry import READERS
from patcher.onnx.steps import has_body
from patcher.plugins import MODULE_PATCHES, RULES, Patch, load_plugins

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "scripts" / "scoreboard" / "results"
STAMP = "<!-- Written by scripts/generate_docs.py. -->"
OUTCOMES = {
    "ok": "ok",
    "unloadable": "exits with 0, does not load",
    "wrong": "exits with 0, wrong",
    "refused": "fails",
    "crashed": "crashes or hangs",
}

SWEEPS_INTRODUCTION = """\
`scripts/scoreboard/sweep` goes through every architecture of transformers, shrunk, and the
smallest model of each of timm's families, at its real size. All have random weights, with which
some amplify float32's own rounding beyond the tolerance of 0.001."""
CAUSES = {
    "cpmant": "It makes a Python list of the positions.",
    "deimv2": "It amplifies rounding: PyTorch's own float32 and float64 differ by 0.0007.",
    "dory": "It amplifies rounding: shaking the last bits moves it by 0.005 in PyTorch.",
    "funnel": "It makes a Python list of the positions.",
    "halonet_h1": "It amplifies rounding: PyTorch's own float32 and float64 differ by 0.15.",
    "levit": "It amplifies rounding: PyTorch's own float32 and float64 differ by 0.014.",
    "recurrent_gemma": "It has a Python loop over the sequence.",
    "rexnet_100": "It amplifies rounding: PyTorch's own float32 and float64 differ by 0.0014.",
    "sam2_hiera_tiny": "The formula for its number of windows is longer than ncnn can read.",
    "rwkv": "It has a Python loop over the sequence.",
    "xlstm": "It has a Python loop over chunks of the sequence.",
}

OPERATORS_INTRODUCTION = """\
Any rank, batch size and real dtype is taken, unless a limit says otherwise. An operator that is not
here goes through PyTorch's own decomposition, and converts if its parts do. Past a limit, the
export is refused with the reason.

These hold throughout:

- ncnn computes in float32. Integers are exact up to 16,777,216, and a guard refuses more.
- [Extreme values](../verification.md#extreme-values), such as a zero divisor, give PyTorch's
  result.
- A result whose size follows values is padded, or
  [the model is cut there](../detection.md#sizes-that-follow-values). It is also cut at a
  sort, a search or a scatter that is past its limit, which the runtime then does.
- Matrix factorisations do not convert.
- Uniform and normal random numbers become inputs that the runtime draws."""

ONNX_INTRODUCTION = """\
Each is read in every opset from 7 on, and then has the limits of the PyTorch operators that compute
it. [ONNX files](../onnx.md) has the rest."""

MODELS_INTRODUCTION = """\
Each model is its library's own code, with the inputs that users pass. The files are judged in stock
ncnn on inputs that the exporter never saw, and a dynamic case at a third size. The error is a
share of the output's scale, with fp32 weights. [Figures](../figures.md#scoreboard) has the method.

In stock ncnn a mixture of experts runs every expert, and the runtimes run only the chosen ones. The
decoders here are one call with no cache; [`--task generate`](../generation.md) exports that too."""


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = (headings, ["---"] * len(headings), *rows)
    return "\n".join(
        f"| {' | '.join(str(cell).replace('|', '&#124;') for cell in row)} |" for row in lines
    )


def names(operators: Iterable[object]) -> str:
    short = (str(op).split()[-1].removeprefix("aten.").split(".")[0] for op in operators)
    return ", ".join(f"`{name}`" for name in dict.fromkeys(short))


def onnx_section() -> list[str]:
    load_readers()
    families = defaultdict(list)
    for name, readers in sorted(READERS.items()):
        module = readers[0].function.__module__.rpartition(".")[2]
        limits = next((f" ({reader.limits})" for reader in readers if reader.limits), "")
        families[module.replace("_", " ").capitalize()].append(f"`{name}`{limits}")
    families["Quantized"] += [f"`{name}`" for name in sorted(FORMS)]
    schemas = {f"{x.domain}.{x.name}".lstrip("."): x for x in onnx.defs.get_all_schemas()}
    rest = sorted(schemas.keys() - READERS.keys() - FORMS.keys())
    defined = [name for name in rest if has_body(schemas[name])]
    rows = [(family, ", ".join(items)) for family, items in sorted(families.items())]
    rows += [
        ("By the standard's definitions", ", ".join(f"`{name}`" for name in defined)),
        ("Only on constants", ", ".join(f"`{name}`" for name in rest if name not in defined)),
    ]
    return ["## ONNX", ONNX_INTRODUCTION, table(("Family", "Operators, with their limits"), rows)]


def operators_page() -> str:
    load_rules()
    load_plugins()
    native, families = defaultdict(list), defaultdict(list[Patch])
    for op in (op for op in NATIVE if op.namespace == "aten"):
        native[NATIVE[op].limits].append(op)
    for patch in (patch for patch in RULES.by_name.values() if patch.is_built_in):
        families[patch.function.__module__.rpartition(".")[2]].append(patch)
    parts = ["# Operators", STAMP, OPERATORS_INTRODUCTION, "## Passed to pnnx as they are"]
    parts.append(table(("Operators", "When they have"), [(names(o), k) for k, o in native.items()]))
    for family, patches in sorted(families.items()):
        rows = [
            (names(p.targets), "" if p.why == ALIAS else p.why, p.limits, f"`{p.name}`")
            for p in patches
        ]
        parts += [
            f"## {family.replace('_', ' ').capitalize()}",
            table(("Operators", "Why", "Limits", "Rule"), rows),
        ]
    ours = [
        p
        for r in (RULES, MODULE_PATCHES)
        for p in r.by_name.values()
        if p.function.__module__.startswith("model_patches")
    ]
    rows = [
        (
            ", ".join(
                dict.fromkeys(f"`{t.partition('(')[0].rpartition(':')[2]}`" for t in p.targets)
            ),
            p.why,
            p.function.__module__.split(".")[1].removesuffix("_patches"),
            f"`{p.name}`",
        )
        for p in sorted(ours, key=lambda patch: patch.function.__module__)
    ]
    parts += ["## Libraries", table(("Replaces", "Why", "Library", "Patch"), rows), *onnx_section()]
    return "\n\n".join(parts) + "\n"


def results(tool: str, suite: str) -> dict[str, Any]:
    lines = (RESULTS / tool / f"{suite}.jsonl").read_text().splitlines()
    return {result["name"]: result for result in map(json.loads, lines)}


def sweeps_section() -> list[str]:
    totals, failures = [], defaultdict(list)
    for library, sizes in product(("transformers", "timm"), ("fixed", "dynamic")):
        found = results("patcher", f"all_{library}_{sizes}").values()
        counts = Counter(result["outcome"] for result in found)
        share = f"{counts['ok']} of {len(found)} ({counts['ok'] / len(found):.1%})"
        totals.append((library, sizes, share, counts["wrong"] + counts["unloadable"]))
        for result in (result for result in found if result["outcome"] != "ok"):
            name = result["name"].rpartition(".")[2]
            failures[name, CAUSES.get(name, result["detail"])].append(sizes)
    rows = [(name, " and ".join(sizes), cause) for (name, cause), sizes in failures.items()]
    return [
        "## Whole libraries",
        SWEEPS_INTRODUCTION,
        table(("Library", "Sizes", "Converted correctly", "Silent failures"), totals),
        table(("Not converted", "Sizes", "Cause"), rows),
    ]


def models_page() -> str:
    parts = ["# Models", STAMP, MODELS_INTRODUCTION, *sweeps_section()]
    for suite, heading in (
        ("pretrained", "Published weights"),
        ("models", "Architectures, at toy size with random weights"),
        ("scans", "Scans at real lengths"),
    ):
        stock, rows = results("pnnx", suite), []
        for name, ours in results("patcher", suite).items():
            outcomes = (OUTCOMES[each["outcome"]] for each in (stock[name], ours))
            rows.append((name, *outcomes, ours.get("error", ""), ours.get("layers", "")))
        parts += [
            f"## {heading}",
            table(("Case", "Stock pnnx", "pnnx-patcher", "Error", "Layers"), rows),
        ]
    return "\n\n".join(parts) + "\n"
