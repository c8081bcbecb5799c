"""`STEM_ncnn.h`: the loader's C++, followed by a manifest as tables and a class."""

from collections.abc import Iterator, Sequence
from dataclasses import fields
from importlib.resources import files
from textwrap import indent
from typing import Any
from unicodedata import normalize

import numpy as np

from patcher.bundle.cpp.syntax import braced, commented, expression, identifiers, quoted
from patcher.runtime.digests import digest
from patcher.runtime.formulas import names_in
from patcher.runtime.manifest import Blob, Manifest, Ports
from patcher.runtime.pictures import Picture
from patcher.runtime.sampling import Settings
from patcher.runtime.schedule import FORWARD, GENERATE
from patcher.runtime.wording import in_words, written_shape

_Class = tuple[list[str], list[str], list[str]]  # the files that it needs, its tables, and itself

_SHARED = files("patcher.runtime.cpp")
_EXACT = 1 << 24
_ID_LISTS = {field.name for field in fields(Settings) if field.name.endswith(("_id", "_tokens"))}
_ID_LISTS -= {"max_new_tokens", "min_new_tokens"}


def namespace_of(stem: str) -> str:
    """A letter with no Latin form is spelt by its number, so that two such stems stay apart."""
    letters = (
        f"_u{ord(x):x}_" if x.isalnum() and not normalize("NFKD", x)[0].isascii() else x
        for x in stem
    )
    return identifiers([f"{''.join(letters)}_ncnn"])[0]


def own_blobs(blobs: Sequence[Blob]) -> dict[str, Blob]:
    """By their names as members."""
    own = [blob for blob in blobs if not blob.role]
    return dict(zip(identifiers(blob.name for blob in own), own, strict=True))


def array_type(blob: Blob) -> str:
    dtype = np.dtype("uint8" if blob.model_dtype == "bool" else blob.model_dtype)
    return f"patcher::Array<{'float' if dtype.kind == 'f' else f'{dtype.name}_t'}>"


def header(stem: str, manifest: Manifest) -> str:
    name, picture = namespace_of(stem), manifest.picture
    # Two exports with one namespace must collide when they are compiled, and not hide each other.
    guard = f"PNNX_PATCHER_{name}_{digest(str(manifest.digests).encode())[-8:]}".upper()
    own_parts, own_tables, public = _CLASSES[manifest.method_name](manifest)
    parts = ["loader.h", *(["picture.h"] if picture else []), *own_parts]
    tables = [*(_spec(graph, manifest) for graph in manifest.graphs), *own_tables]
    public += [picture_function(picture, manifest)] if picture else []
    public += [_labels(manifest.labels)] if manifest.labels else []
    return "\n".join([
        commented(f"Runs {manifest.param} in stock ncnn. Written by pnnx-patcher; do not edit."),
        f"// What a program uses is at the end, in namespace {name}.\n",
        *(_SHARED.joinpath(part).read_text(encoding="utf-8") for part in parts),
        f"#ifndef {guard}\n#define {guard}\n",
        f"namespace {name} {{\nnamespace tables {{\n\nusing namespace patcher::detail;\n",
        *tables,
        "}  // namespace tables\n",
        *public,
        f"}}  // namespace {name}\n\n#endif\n",
    ])  # fmt: skip


def _block(opening: str, lines: Sequence[str], closing: str = "}") -> str:
    body = indent("\n".join(lines), "    ")
    return f"{opening} {{\n{body}\n{closing}\n"


def _function_of_sizes(formulas: Sequence[int | str], body: str) -> str:
    parameter = " s" if any(map(names_in, formulas)) else ""
    return f"[](const Sizes&{parameter}) {{ return {body}; }}"


def _spec(graph: Ports, manifest: Manifest) -> str:
    sizes = list(graph.sizes)
    lines = [
        "Spec spec;",
        f"spec.param = {quoted(graph.param)};",
        f"spec.bin = {quoted(graph.bin)};",
        f"spec.param_digest = {quoted(manifest.digests[graph.param])};",
        f"spec.bin_digest = {quoted(manifest.digests[graph.bin])};",
        f"spec.dynamic_sizes = {len(sizes)};",
    ]
    if graph.oldest_ncnn:
        lines.append(f"spec.oldest_ncnn = {graph.oldest_ncnn.rpartition('.')[2]};")
    for blob in (blob for each in manifest.graphs for blob in each.inputs):
        if blob.table and blob.table.bin == graph.bin:
            lines.append(f"spec.tables.push_back({_table(blob.table)});")
    for condition in graph.limits:
        holds = _function_of_sizes([condition], expression(condition, sizes))
        words = quoted(in_words(condition, graph))
        lines.append(f"spec.conditions.push_back({{{words}, {holds}}});")
    for side, blobs in (("inputs", graph.inputs), ("outputs", graph.outputs)):
        lines += [_block("", [*_blob(side, blob, sizes)]).strip() for blob in blobs]
    return _block(f"inline Spec {graph.name}()", [*lines, "return spec;"])


def _blob(side: str, blob: Blob, sizes: list[str]) -> Iterator[str]:
    names = ", ".join(map(quoted, (blob.name, blob.blob, written_shape(blob))))
    yield f"Blob& blob = add(spec.{side}, {names});"
    shape = braced(expression(size, sizes) for size in blob.shape)
    is_whole = side == "inputs" and np.dtype(blob.model_dtype).kind != "f"
    usual = (0, 1) if blob.model_dtype == "bool" else (1 - _EXACT, _EXACT - 1)
    within = (-blob.largest, blob.largest) if blob.largest else (None, None)
    least, most = blob.range or (usual if is_whole else within)
    members = {
        "formula": _function_of_sizes(blob.shape, f"Sizes{shape}"),
        "size_at": side == "inputs"
        and braced(sizes.index(n) if n in sizes else -1 for n in blob.shape),
        "batch_axis": blob.batch_axis,
        "role": blob.role and f"Role::{blob.role.capitalize()}",
        "about": blob.about and quoted(blob.about),
        "initial": blob.initial and quoted(blob.initial),
        "is_int32": blob.dtype == "int32" and "true",
        "is_opaque": blob.is_opaque and "true",
        "is_optional": blob.is_optional and "true",
        "least": least,
        "most": most,
        "table": blob.table and _table(blob.table),
    }
    given = ((key, value) for key, value in members.items() if value is not False)
    yield from (f"blob.{key} = {value};" for key, value in given if value is not None)


def _table(table: Any) -> str:
    offsets = table.scales, table.row_factors, table.column_factors
    scales, *factors = (-1 if offset is None else offset for offset in offsets)
    layout = table.offset, table.rows, table.width, np.dtype(table.dtype).itemsize
    return "Table" + braced([quoted(table.blob), *layout, scales, table.block or 0, *factors])


def _caller(manifest: Manifest) -> _Class:
    (graph,) = manifest.graphs
    inputs, outputs = own_blobs(manifest.inputs), own_blobs(manifest.outputs)

    def struct(name: str, blobs: dict[str, Blob]) -> str:
        rows = ((array_type(b), key, commented(written_shape(b))) for key, b in blobs.items())
        return _block(f"struct {name}", ["{} {};  {}".format(*row) for row in rows], "};")

    lines, given = [], []
    for number, (member, blob) in enumerate(inputs.items()):
        if is_converted := "float" not in array_type(blob):
            lines.append(f"const patcher::Array<float> input{number} = floats(in.{member});")
        given.append(f"&input{number}" if is_converted else f"&in.{member}")
    lines += [
        "std::vector<patcher::Array<float>> results;",
        f"if (!call({braced(given)}, results)) return false;",
        *(f"assign(out.{member}, results[{number}]);" for number, member in enumerate(outputs)),
        "return true;",
    ]
    run = _block(f"bool run(const Inputs&{' in' * bool(inputs)}, Outputs& out)", lines).rstrip()
    members = [f"Model() : Caller(tables::{graph.name}()) {{}}\n", run]
    public = [
        *(commented(f"It needs that {in_words(each, graph)}.") for each in graph.limits),
        struct("Inputs", inputs),
        struct("Outputs", outputs),
        "// It also has load, reset, seed, options and error. Use each from one thread at a time.",
        _block("struct Model : patcher::detail::Caller", members, "};"),
    ]
    return [], [], public


_GENERATOR = """\
// It has load, generate, settings, seed, options and error. Use each from one thread at a time.
struct Model : patcher::detail::Generator {
    Model() : Generator(tables::generation()) {}
};
"""


def _generator(manifest: Manifest) -> _Class:
    described = manifest.generation or {}
    speech = described.get("speech", {})
    members = {graph.name: f"{graph.name}()" for graph in manifest.graphs}
    for key, value in described["settings"].items():
        if key != "pad_token_id":  # which only batches need
            is_list = key in _ID_LISTS
            members[f"settings.{key}"] = braced(np.ravel(value)) if is_list else str(value).lower()
    if language := (speech.get("language") or "").lower().strip("<|>"):
        members["settings.language"] = quoted(speech["codes"].get(language, language))
    if speech.get("task"):
        members["settings.task"] = quoted(speech["task"])
    members["forced"] = braced(-1 if x is None else x for x in speech.get("forced", ()))
    members["context_is_cut"] = str(described["context_is_cut"]).lower()
    numbers = {key: described.get(key) for key in ("context", "start")}
    numbers["no_timestamps"] = speech.get("no_timestamps_token_id")
    members |= {key: str(number) for key, number in numbers.items() if number is not None}
    for key, stored in (("languages", "lang_to_id"), ("tasks", "task_to_id")):
        if ids := speech.get(stored):
            members[key] = braced(braced([quoted(x.strip("<|>")), n]) for x, n in ids.items())
    lines = [f"model.{key} = {value};" for key, value in members.items()]
    table = _block("inline Generation generation()", ["Generation model;", *lines, "return model;"])
    return ["generation.h"], [table], [_GENERATOR]


_CLASSES = {FORWARD: _caller, GENERATE: _generator}  # by the method's name


def picture_function(picture: Picture, manifest: Manifest) -> str:
    rank = len(next(blob for blob in manifest.inputs if blob.name == picture.input).shape)
    shape = braced([*[1] * (rank - 3), len(picture.mean), *picture.size])
    scaling, box = picture.scaling_and_box
    kinds = {
        "Scaling": scaling, "Rounding": picture.rounding, "Placement": picture.placement,
        "Filter": picture.interpolation,
    }  # fmt: skip
    levels = picture.mean, picture.std, picture.fill or [0] * len(picture.mean)
    wanted = braced([
        shape, braced(box), *(f"patcher::detail::{kind}::{x}" for kind, x in kinds.items()),
        str(picture.colors == "BGR").lower(),
        *(braced(f"{float(x)}f" for x in each) for each in levels),
    ])  # fmt: skip
    opening = (
        f"{commented(f'A picture of any size as {picture.input}, prepared as for the model.')}\n"
        "inline patcher::Array<float> picture(const unsigned char* pixels, int width, int height,\n"
        "                                     patcher::Pixels order = patcher::Pixels::RGB)"
    )
    lines = [f"const patcher::detail::Picture wanted = {wanted};"]
    return _block(opening, [*lines, "return prepare(wanted, pixels, width, height, order);"])


def _labels(labels: Sequence[str]) -> str:
    names = _block("static const char* const names[] =", [f"{quoted(x)}," for x in labels], "};")
    lines = [names.rstrip(), f'return number < {len(labels)} ? names[number] : "";']
    return _block(
        "// The name of a class, in UTF-8.\ninline const char* label(size_t number)", lines
    )
