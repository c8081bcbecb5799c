"""`STEM_ncnn.h`: the model's own names and types, in front of the C++ runtime."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from textwrap import indent
from unicodedata import normalize

import numpy as np

from patcher.bundle.cpp.syntax import commented, identifiers, quoted
from patcher.runtime.manifest import Blob, Manifest
from patcher.runtime.pipelines import written
from patcher.runtime.schedule import Argument
from patcher.runtime.wording import in_words, written_shape

LIBRARY = "patcher"  # its folder, inside `STEM_cpp`


@dataclass(frozen=True)
class Member:
    name: str  # in Python
    type: str
    about: str


@dataclass(frozen=True)
class Signature:
    """Of a method. The members are by their names in C++."""

    method: str
    scope: str  # that its structs have, if there are several methods
    inputs: dict[str, Member]
    outputs: dict[str, Member]


def namespace_of(stem: str) -> str:
    """A letter with no Latin form is spelt by its number, so that two such stems stay apart."""
    letters = (
        f"_u{ord(x):x}_" if x.isalnum() and not normalize("NFKD", x)[0].isascii() else x
        for x in stem
    )
    return identifiers([f"{''.join(letters)}_ncnn"])[0]


def signatures_of(manifest: Manifest, dtypes: Sequence[Sequence[str]]) -> list[Signature]:
    """`dtypes` has those of each method's outputs. A generator has no signatures."""

    def members(each: Sequence[Member]) -> dict[str, Member]:
        return dict(zip(identifiers(x.name for x in each), each, strict=True))

    def of_blobs(blobs: Sequence[Blob]) -> dict[str, Member]:
        own = (x for x in blobs if not x.role)
        return members([Member(x.name, _array_of(x.model_dtype), written_shape(x)) for x in own])

    def of_argument(x: Argument) -> Member:
        return Member(
            x.name, "patcher::Value" if x.shape is None else _array_of(x.dtype), written(x)
        )

    if manifest.generation:
        return []
    if not manifest.is_pipeline:
        return [
            Signature(manifest.method_name, "", *map(of_blobs, (manifest.inputs, manifest.outputs)))
        ]
    scopes = identifiers([*_OWN_NAMES, *manifest.methods])[len(_OWN_NAMES) :]
    return [
        Signature(
            name,
            scope * (len(scopes) > 1),
            members([*map(of_argument, method.arguments or ())]),
            members(
                [
                    Member(x, _array_of(kind), "")
                    for x, kind in zip(method.outputs, kinds, strict=True)
                ]
            ),
        )
        for (name, method), scope, kinds in zip(
            manifest.methods.items(), scopes, dtypes, strict=True
        )
    ]


def has_tokenizer(manifest: Manifest) -> bool:
    """A plain model takes ids, whatever lies beside it."""
    return not manifest.text and any(name.startswith("tokenizer") for name in manifest.assets)


def header(stem: str, manifest: Manifest, signatures: Sequence[Signature]) -> str:
    name = namespace_of(stem)
    # Two exports with one namespace must collide when they are compiled, and not hide each other.
    guard = f"PNNX_PATCHER_{name}_{manifest.as_stored()['digest'][-8:]}".upper()
    parts = ["assistant" if manifest.generation else "bundle"]
    parts += ["tokenizer"] * has_tokenizer(manifest) + ["picture"] * bool(manifest.picture)
    limits = () if manifest.generation or manifest.is_pipeline else manifest.graphs[0].limits
    return "\n".join([
        commented(f"Runs {stem} in stock ncnn. Written by pnnx-patcher; do not edit."),
        *(commented(f"It needs that {in_words(x, manifest.graphs[0])}.") for x in limits),
        f"#ifndef {guard}\n#define {guard}\n",
        *(f'#include "{stem}_cpp/{LIBRARY}/include/patcher/{part}.h"' for part in parts),
        f"\nnamespace {name} {{\n",
        _MANIFEST.replace("STEM", stem),
        *map(_structs, signatures),
        _model(name, manifest, signatures),
        *([_picture(manifest)] if manifest.picture else []),
        *([_LABEL] if manifest.labels else []),
        f"}}  // namespace {name}\n\n#endif\n",
    ])  # fmt: skip


_OWN_NAMES = "manifest", "picture", "label", "std"
_MANIFEST = """\
inline const patcher::Node& manifest() {
    static const unsigned char bytes[] = {
#include "STEM_cpp/manifest.inc"
    };
    static const patcher::Node node = patcher::Node::unpacked(bytes, sizeof bytes);
    return node;
}
"""
_LABEL = """\
// The name of a class, in UTF-8.
inline const char* label(size_t number) { return manifest()["labels"].at(number).text.c_str(); }
"""


def _array_of(name: str) -> str:
    dtype = np.dtype("uint8" if name == "bool" else name)
    return f"patcher::Array<{'float' if dtype.kind == 'f' else f'{dtype.name}_t'}>"


def _block(opening: str, lines: Sequence[str], closing: str = "}") -> str:
    body = indent("\n".join(lines), "    ")
    return f"{opening} {{\n{body}\n{closing}\n"


def _structs(signature: Signature) -> str:
    def struct(name: str, members: Mapping[str, Member]) -> str:
        notes = {key: f"  {commented(x.about)}" * bool(x.about) for key, x in members.items()}
        return _block(
            f"struct {name}", [f"{x.type} {k};{notes[k]}" for k, x in members.items()], "};"
        )

    text = "\n".join([struct("Inputs", signature.inputs), struct("Outputs", signature.outputs)])
    return _block(f"namespace {signature.scope}", [text.rstrip()]) if signature.scope else text


def _model(name: str, manifest: Manifest, signatures: Sequence[Signature]) -> str:
    base = "Assistant" if manifest.generation else "Bundle"
    setup = " patcher::use_tokenizers(*this); " * (has_tokenizer(manifest) and bool(signatures))
    members = [f"Model() : {base}(::{name}::manifest()) {{{setup}}}", *map(_run, signatures)]
    return _block(f"struct Model : patcher::{base}", members, "};")


def _run(signature: Signature) -> str:
    scope = f"{signature.scope}::" * bool(signature.scope)
    lines = [
        "patcher::Values given, made;",
        *(f"given[{quoted(x.name)}] = in.{key};" for key, x in signature.inputs.items()),
        f"if (!call({quoted(signature.method)}, std::move(given), made)) return false;",
        *(
            f"out.{key} = made[{quoted(x.name)}].array{x.type.removeprefix('patcher::Array')}();"
            for key, x in signature.outputs.items()
        ),
        "return true;",
    ]
    given = " in" * bool(signature.inputs)
    return _block(f"\nbool run(const {scope}Inputs&{given}, {scope}Outputs& out)", lines).rstrip()


def _picture(manifest: Manifest) -> str:
    name = manifest.picture.input if manifest.picture else ""
    rank = len(next(blob for blob in manifest.inputs if blob.name == name).shape)
    opening = (
        f"{commented(f'A picture of any size as {name}, prepared as for the model.')}\n"
        "inline patcher::Array<float> picture(const unsigned char* pixels, int width, int height,\n"
        "                                     patcher::Pixels order = patcher::Pixels::RGB)"
    )
    given = f'manifest()["picture"], {{pixels, width, height, order}}, {rank}'
    return _block(opening, [f"return patcher::prepared({given});"])
