"""A small program that uses the header, another that runs the cases, and their CMake."""

from collections.abc import Sequence
from string import Template

import numpy as np

from patcher.bundle.cpp.header import LIBRARY, Signature, has_tokenizer, namespace_of
from patcher.bundle.cpp.syntax import braced, quoted
from patcher.runtime.manifest import Manifest
from patcher.runtime.pipelines import TEXT

_CMAKE = Template("""\
# cmake -B build -Dncnn_DIR=NCNN/lib/cmake/ncnn && cmake --build build
# `cmake --build build --target check` makes a program that compares this runtime with Python's.
cmake_minimum_required(VERSION 3.18)
project(example C CXX)
if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release)
endif()
set(PATCHER_TEXT $has_text)
add_subdirectory($library)
add_executable(example main.cpp)
add_executable(check EXCLUDE_FROM_ALL check.cpp)
target_link_libraries(example PRIVATE patcher::$part)
target_link_libraries(check PRIVATE patcher::$part)
""")
_CHECK = Template("""\
// Usage: check FOLDER
// It runs the cases in FOLDER, whose answers are those of the Python runtime in fp32.
#include <patcher/cases.h>

#include "../$header"

int main(int count, char** arguments) {
    const std::string folder = count > 1 ? arguments[1] : ".", cases = folder + $cases;
    patcher::Replayer model($name::manifest());$setup
    ncnn::Option& options = model.options;
    options.use_fp16_packed = options.use_fp16_storage = options.use_fp16_arithmetic = false;
    if (!model.load(folder)) return std::puts(model.error()), 1;
    double largest = 0;
    for (int number = 0; number < $count; number++) {
        patcher::Arrays given, wanted, made;
        const std::string path = cases + std::to_string(number);
        if (!read_arrays(path + ".in", given) || !read_arrays(path + ".out", wanted))
            return std::printf("cannot read %s\\n", path.c_str()), 1;
        if (!model.replay(given, true, made)) return std::puts(model.error()), 1;
        made.resize(wanted.size());
        for (size_t i = 0; i < made.size(); i++)
            largest = std::fmax(largest, error_between(wanted[i], made[i]));
    }
    std::printf("the largest error is %.2g (tolerance $tolerance)\\n", largest);
    return largest > $tolerance;
}
""")
_FRAME = Template("""\
// Usage: example FOLDER$usage
// FOLDER has the .param and .bin files. Each export writes this file again, so edit a copy.
#include <fstream>
#include <iostream>

#include "../$header"

static int fail(const char* reason) {
    std::cerr << reason << "\\n";
    return 1;
}
$helpers
int main(int count, char** arguments) {
    if (count < $least) return fail("usage: example FOLDER$usage");
    $name::Model model;
    if (!model.load(arguments[1])) return fail(model.error());

$body
}
""")
_SHOW = """
template <class T>
static void show(const char* name, const patcher::Array<T>& array) {
    std::cout << name << " [";
    for (size_t i = 0; i < array.shape.size(); i++) std::cout << (i ? ", " : "") << array.shape[i];
    std::cout << "]:";
    for (size_t i = 0; i < array.values.size() && i < 8; i++) std::cout << " " << +array.values[i];
    std::cout << "\\n";
}
"""
_PRINT = """
static bool print(const std::string& piece) { return bool(std::cout << piece << std::flush); }
"""
_READ_PICTURE = """\
std::ifstream file(arguments[2], std::ios::binary);
std::string kind;
int width = 0, height = 0, levels = 0;
(file >> kind >> width >> height >> levels).get();
const std::vector<unsigned char> pixels(std::istreambuf_iterator<char>(file), {});
const bool is_read = kind == "P6" && levels == 255 && pixels.size() == size_t(3) * width * height;
if (count > 2 && !is_read) return fail("the picture must be a binary PPM file, with no comment");"""
_NAME_CLASS = Template("""\
const auto& scores = out.$member.values;
const auto best = std::max_element(scores.begin(), scores.end());
std::cout << $name::label(best - scores.begin()) << "\\n";""")
_NAME_BOXES = Template("""\
// A box is its centre and its size, as shares of the input's width and height.
for (int query = 0, columns = out.logits.shape[2]; query < out.logits.shape[1]; query++) {
    const float* scores = &out.logits.values[query * columns];
    const float* box = &out.pred_boxes.values[query * 4];
    const float* best = std::max_element(scores, scores + $classes);
    const bool is_softmax = columns > $classes;  // whose last column is for no object
    float total = is_softmax ? 0 : 1 + std::exp(-*best);
    for (int i = 0; is_softmax && i < columns; i++) total += std::exp(scores[i] - *best);
    if (total > 2) continue;
    std::printf("%.3f %s at %.3f %.3f %.3f %.3f\\n", 1 / total, $name::label(best - scores), box[0],
                box[1], box[2], box[3]);
}""")
_GENERATE = """\
patcher::Ids answer;
const auto print = [](int id) { return bool(std::cout << id << " " << std::flush); };
if (!model.generate(input, answer, print)) return fail(model.error());
std::cout << "\\n";"""
_READ_IDS = """\
patcher::Ids input;
for (int i = 2; i < count; i++) input.push_back(std::atoi(arguments[i]));"""
_SAY = Template("""\
std::string text;
if (!model.$call, text, print)) return fail(model.error());
std::cout << "\\n";
if (model.was_cut) std::cerr << "The text was cut before its end.\\n";""")
_SHOWN = "if (count > 2) pictures.push_back({pixels.data(), width, height});"
_CHAT = """\
patcher::Chat chat = model.chat();
for (std::string line, reply; std::getline(std::cin, line); pictures.clear()) {
    if (!line.empty() && line.back() == '\\r') line.pop_back();
    if (!chat.send(line, reply, print, pictures)) fail(model.error());
    else if (model.was_cut) std::cerr << "The reply was cut before its end.\\n";
    std::cout << std::endl;
}"""

_Program = tuple[str, str, list[str]]  # its usage, its helpers, and the parts of its body


def cmake(manifest: Manifest) -> str:
    has_text, part = ("ON", "text") if has_tokenizer(manifest) else ("OFF", "runtime")
    return _CMAKE.substitute(has_text=has_text, library=LIBRARY, part=part)


def checker(stem: str, manifest: Manifest, count: int, tolerance: float) -> str:
    takes_text = manifest.is_pipeline and has_tokenizer(manifest)
    return _CHECK.substitute(
        header=f"{stem}_ncnn.h",
        cases=quoted(f"/{stem}_cpp/cases/"),
        name=namespace_of(stem),
        setup="\n    use_tokenizers(model);" * takes_text,
        count=count,
        tolerance=tolerance,
    )


def program(
    stem: str, manifest: Manifest, signatures: Sequence[Signature], example: Sequence[np.ndarray]
) -> str:
    """`example` is the first case."""
    name = namespace_of(stem)
    usage, helpers, parts = (
        _calling(name, manifest, signatures[0], example) if signatures else _generating(manifest)
    )
    body = "\n".join(f"    {line}" for part in parts for line in part.splitlines())
    least = 3 if usage[1:2].isupper() else 2
    return _FRAME.substitute(
        usage=usage, header=f"{stem}_ncnn.h", helpers=helpers, least=least, name=name, body=body
    )


def _generating(manifest: Manifest) -> _Program:
    described, source = manifest.generation or {}, manifest.first_called.inputs[0]
    takes_ids = "float" not in source.model_dtype
    if not (has_tokenizer(manifest) and (takes_ids or "sound" in described)):
        shape = braced(size if isinstance(size, int) else 1000 for size in source.shape)
        features = f"const patcher::Array<float> input(patcher::Shape{shape});  // put yours here"
        return " ID..." * takes_ids, "", [_READ_IDS if takes_ids else features, _GENERATE]
    if not takes_ids:
        hear = _SAY.substitute(call="transcribe(patcher::read_wav(arguments[2])")
        return " SOUND.wav", _PRINT, [hear]
    limit = "model.settings.max_new_tokens = 400;"
    if "start" in described or not described["chat"]:
        limit = limit.replace("400", str(min(400, (described["context"] or 800) // 2)))
        return " TEXT", _PRINT, [limit, _SAY.substitute(call="answer(arguments[2]")]
    pictures = ["std::vector<patcher::Picture> pictures;"]
    if described.get("media", {}).get("picture", {}).get("views"):
        reading = _READ_PICTURE.replace("(arguments[2]", '(count > 2 ? arguments[2] : ""')
        return " [PICTURE.ppm] < MESSAGES", _PRINT, [reading, *pictures, _SHOWN, _CHAT]
    return " < MESSAGES", _PRINT, [*pictures, _CHAT]


def _calling(
    name: str, manifest: Manifest, signature: Signature, example: Sequence[np.ndarray]
) -> _Program:
    scope = f"{name}::{signature.scope}::" if signature.scope else f"{name}::"
    arguments, picture = manifest.methods[signature.method].arguments, manifest.picture
    ports = {x.name: x for x in arguments or manifest.inputs}
    given = dict(zip(ports, example[arguments is not None :], strict=False))
    parts = [f"{scope}Inputs in;"]
    for key, member in signature.inputs.items():
        port, value = ports[member.name], given[member.name]
        if picture and member.name == picture.input:
            parts += [_READ_PICTURE, f"in.{key} = {name}::picture(pixels.data(), width, height);"]
        elif member.type == "patcher::Value":
            choices = getattr(port, "choices", None)
            plain = (
                choices[int(value)]
                if choices
                else value.tobytes().decode()
                if port.dtype == TEXT
                else float(value)
            )
            parts += [] if plain is None else [f"in.{key} = {_literal(plain)};"]
        else:
            ends = getattr(port, "range", None) or [0, 1]
            parts.append(f"in.{key} = {member.type}(patcher::Shape{braced(value.shape)});")
            parts.append(
                f"for (auto& value : in.{key}.values) value = {min(1, ends[1])};  // put yours here"
            )
    parts += [f"{scope}Outputs out;", "if (!model.run(in, out)) return fail(model.error());"]
    parts += [f"show({quoted(x.name)}, out.{key});" for key, x in signature.outputs.items()]
    scores = (
        k for k, x in signature.outputs.items() if x.about == f"[1, {len(manifest.labels or ())}]"
    )
    if manifest.labels and (member_name := next(scores, None)):
        parts.append(_NAME_CLASS.substitute(member=member_name, name=name))
    if manifest.labels and signature.outputs.keys() >= {"logits", "pred_boxes"}:
        parts.append(_NAME_BOXES.substitute(name=name, classes=len(manifest.labels)))
    return " PICTURE.ppm" if picture else "", _SHOW, parts


def _literal(value: str | float) -> str:
    return quoted(value) if isinstance(value, str) else repr(float(value))
