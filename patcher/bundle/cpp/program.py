"""A small program that uses the header, and the CMake that builds it."""

from collections.abc import Sequence
from string import Template

from patcher.bundle.cpp.header import array_type, namespace_of, own_blobs
from patcher.bundle.cpp.syntax import braced, quoted
from patcher.runtime.manifest import Manifest
from patcher.runtime.schedule import FORWARD, GENERATE

CMAKE = """\
# cmake -B build -Dncnn_DIR=NCNN/lib/cmake/ncnn && cmake --build build
cmake_minimum_required(VERSION 3.14)
project(example CXX)
find_package(ncnn REQUIRED)
add_executable(example main.cpp)
target_compile_features(example PRIVATE cxx_std_11)
target_link_libraries(example PRIVATE ncnn)
"""

_FRAME = Template("""\
// Usage: example FOLDER$usage
// FOLDER has the .param and .bin files. Each export writes this file again, so edit a copy.
#include <cstdlib>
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
_READ_PICTURE = Template("""\
std::ifstream file(arguments[2], std::ios::binary);
std::string kind;
int width = 0, height = 0, levels = 0;
(file >> kind >> width >> height >> levels).get();
const std::vector<unsigned char> pixels(std::istreambuf_iterator<char>(file), {});
if (kind != "P6" || levels != 255 || width < 1 || pixels.size() != size_t(3) * width * height)
    return fail("the picture must be a binary PPM file, with no comment");
in.$member = $name::picture(pixels.data(), width, height);""")
_NAME_CLASS = Template("""\
const auto& scores = out.$member.values;
const auto best = std::max_element(scores.begin(), scores.end());
std::cout << $name::label(best - scores.begin()) << "\\n";""")
_GENERATE = """\
patcher::Ids answer;
const auto print = [](int id) { return bool(std::cout << id << " " << std::flush); };
if (!model.generate(input, answer, print)) return fail(model.error());
std::cout << "\\n";"""
_READ_IDS = """\
patcher::Ids input;
for (int i = 2; i < count; i++) input.push_back(std::atoi(arguments[i]));"""


def program(stem: str, header: str, manifest: Manifest, shapes: Sequence[Sequence[int]]) -> str:
    """`shapes` are those of the example's inputs."""
    name = namespace_of(stem)
    write, helpers = {FORWARD: (_calling, _SHOW), GENERATE: (_generating, "")}[manifest.method_name]
    usage, parts = write(name, manifest, shapes)
    body = "\n".join(f"    {line}" for part in parts for line in part.splitlines())
    least = 3 if usage else 2
    return _FRAME.substitute(
        usage=usage, header=header, helpers=helpers, least=least, name=name, body=body
    )


def _generating(
    name: str, manifest: Manifest, shapes: Sequence[Sequence[int]]
) -> tuple[str, list[str]]:
    source = manifest.first_called.inputs[0]
    if "float" not in source.model_dtype:
        return " ID...", [_READ_IDS, _GENERATE]
    features = f"const patcher::Array<float> input(patcher::Shape{braced(shapes[-1])});"
    return "", [f"{features}  // put your own values here", _GENERATE]


def _calling(
    name: str, manifest: Manifest, shapes: Sequence[Sequence[int]]
) -> tuple[str, list[str]]:
    parts, picture = [f"{name}::Inputs in;"], manifest.picture
    for member, blob in own_blobs(manifest.inputs).items():
        shape = braced(shapes[manifest.inputs.index(blob)])
        if picture and blob.name == picture.input:
            parts.append(_READ_PICTURE.substitute(member=member, name=name))
            continue
        parts.append(f"in.{member} = {array_type(blob)}(patcher::Shape{shape});")
        value = min(1, blob.range[1]) if blob.range else 1
        parts.append(f"for (auto& value : in.{member}.values) value = {value};  // put yours here")
    parts += [f"{name}::Outputs out;", "if (!model.run(in, out)) return fail(model.error());"]
    outputs = own_blobs(manifest.outputs)
    parts += [f"show({quoted(blob.name)}, out.{member});" for member, blob in outputs.items()]
    for member, blob in outputs.items():
        if manifest.labels and blob.shape == [1, len(manifest.labels)]:
            parts.append(_NAME_CLASS.substitute(member=member, name=name))
            break
    return " PICTURE.ppm" if picture else "", parts
