"""The header of `cpp=True`, compiled against stock ncnn and compared with the Python loader."""

import subprocess

import numpy as np
import pytest
import timm
import torch
import transformers as T
from cpp_runs import ENVIRONMENT, STRICT
from generators import lively, llama
from PIL import Image
from torch import nn
from torchvision.ops import nms

import patcher
from patcher.bundle.cpp.header import namespace_of
from patcher.bundle.cpp.syntax import identifiers

pytestmark = pytest.mark.cpp

DRIVER = """
#include <fstream>
#include <iostream>
#include "../m_ncnn.h"
template <class T> void print(const std::vector<T>& values) {
    for (T value : values) std::cout << +value << " ";
    std::cout << "\\n";
}
template <class T> void print(const patcher::Array<T>& x) { print(x.shape), print(x.values); }
#define MUST(call) if (!(call)) return std::cerr << model.error(), 1
#define FAILS(call) if (call) return 2; else std::cout << model.error() << "\\n"
int main() {
    std::cout.precision(9);
    m_ncnn::Model model;
    BODY
}
"""


@pytest.fixture
def run(ncnn_dir, tmp_path):
    """Runs the program that the export wrote, or one with this body, and gives its lines."""

    def build_and_run(body=None, *arguments):
        folder = tmp_path / "m_cpp"
        if body:
            (folder / "main.cpp").write_text(DRIVER.replace("BODY", body))
        options = f"-Dncnn_DIR={ncnn_dir}", f"-DCMAKE_CXX_FLAGS={STRICT}", "-DCMAKE_BUILD_TYPE=None"
        subprocess.run(["cmake", "-B", "build", *options], cwd=folder, check=True)
        subprocess.run(["cmake", "--build", "build"], cwd=folder, check=True)
        command = [folder / "build" / "example", ".", *map(str, arguments)]
        return subprocess.check_output(
            command, cwd=tmp_path, env=ENVIRONMENT, text=True
        ).splitlines()

    return build_and_run


@pytest.fixture
def exported(tmp_path):
    def export(model, *inputs, **options):
        patcher.export(model.eval(), tmp_path / "m.pt", *inputs, cpp=True, **options)
        return patcher.load(tmp_path / "m")

    return export


def listed(values):
    return "{" + ", ".join(map(repr, np.ravel(values).tolist())) + "}"


def given(member, x):
    return f"in.{member}.shape = {listed(x.shape)}; in.{member}.values = {listed(x)};"


def assert_printed(lines, arrays):
    for array in arrays:
        shape, values = (np.array(next(lines).split(), float) for _ in range(2))
        assert shape.tolist() == list(array.shape)
        np.testing.assert_allclose(values, array.ravel(), atol=1e-4)


START = "MUST(model.load()); m_ncnn::Inputs in; m_ncnn::Outputs out;"
RUN = "MUST(model.run(in, out));"


def test_a_classifier_from_a_picture_to_its_label(exported, run, tmp_path):
    model = timm.create_model("test_resnet")
    loaded = exported(model, torch.randn(1, 3, 160, 160))
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (9, 14, 3), np.uint8))
    image = image.resize((401, 263), Image.Resampling.BICUBIC)
    image.save(tmp_path / "photo.ppm")
    pixels = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(image)[None]
    (scores,) = loaded(pixels).values()
    shown, label = run(None, "photo.ppm")
    assert label == loaded.manifest.labels[scores.argmax()]
    np.testing.assert_allclose([*map(float, shown.split()[-8:])], scores[0, :8], atol=2e-3)

    (tmp_path / "bgra").write_bytes(np.array(image.convert("RGBA"))[..., [2, 1, 0, 3]].tobytes())
    _, values = run("""
        std::ifstream file("bgra", std::ios::binary);
        const std::vector<unsigned char> pixels(std::istreambuf_iterator<char>(file), {});
        print(m_ncnn::picture(pixels.data(), 401, 263, patcher::Pixels::BGRA));
    """)
    level = 1 / 255 / min(loaded.manifest.picture.std)  # Pillow rounds after each axis
    np.testing.assert_allclose(np.array(values.split(), float), pixels.ravel(), atol=1.5 * level)


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.mix = nn.Embedding(50, 8), nn.Linear(8, 5)

    def forward(self, ids, mask):
        y = self.mix(self.table(ids)) * mask[..., None]
        return {"class": y.argmax(-1), 'a */ "b"\\\n??/': y[:, ::2]}


def test_text_of_any_length_from_memory_with_awkward_names(exported, run):
    def text(length):
        return torch.randint(50, (2, length)), torch.rand(2, length) > 0.3

    loaded = exported(Text(), text(6), text(11))
    ids, mask = text(9)
    lines = iter(run(f"""
        m_ncnn::Inputs in; m_ncnn::Outputs out;
        FAILS(model.run(in, out));
        FAILS(model.load("nowhere"));
        const auto content = [](const char* name) {{
            std::ifstream file(name, std::ios::binary);
            return std::vector<unsigned char>(std::istreambuf_iterator<char>(file), {{}});
        }};
        const auto param = content("m.ncnn.param"), bin = content("m.ncnn.bin");
        const std::string layers(param.begin(), param.end());
        FAILS(model.load(patcher::Memory{{layers.c_str(), bin.data(), bin.size() - 4}}));
        auto damaged = bin;
        damaged[40] ^= 1;
        FAILS(model.load(patcher::Memory{{layers.c_str(), damaged.data(), damaged.size()}}));
        std::ofstream("m.ncnn.bin").write(reinterpret_cast<char*>(damaged.data()), damaged.size());
        FAILS(model.load());
        MUST(model.load(patcher::Memory{{layers.c_str(), bin.data(), bin.size()}}));
        {given("ids", ids)} {given("mask", mask.int())} {RUN}
        print(out.class_); print(out.a_b);
        in.ids.values[0] = 50; FAILS(model.run(in, out));
        {given("ids", ids[:, :4])} FAILS(model.run(in, out));
    """))  # fmt: skip
    for complaint in (
        "not loaded",
        "cannot read nowhere/m.ncnn.param",
        "cut off",
        *["damaged"] * 2,
    ):
        assert complaint in next(lines)
    assert_printed(lines, loaded(ids, mask).values())
    assert next(lines) == "ids must be integers that lie within [0, 49]"
    assert "mask must be" in next(lines)


class Echo(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("line", torch.arange(6.0).reshape(2, 3))

    def forward(self, x):
        y = x + self.line[0]
        self.line.copy_(torch.cat([self.line[1:], y[None]]))
        return y if x.max() < 100 else -y, torch.randn_like(x.expand(300, 3))


def test_state_noise_and_a_guard(exported, run):
    loaded = exported(Echo(), torch.randn(3), fp16=False)
    calls = torch.randn(4, 3)
    steps = "".join(f"{given('x', x)} {RUN} print(out.output_0);" for x in calls)
    seeded = f"model.seed(1); {RUN} print(out.output_1.values);"
    assert "output" in run()[0]
    lines = iter(run(f"""
        {START} {steps} model.reset(); {steps} {seeded} {seeded} {RUN} print(out.output_1.values);
        in.x.values[1] = 101; FAILS(model.run(in, out));
    """))  # fmt: skip
    for _ in range(2):
        assert_printed(lines, [next(iter(loaded(x).values())) for x in calls])
        loaded.reset()
    noise = next(lines)
    assert noise == next(lines) != next(lines)
    assert np.array(noise.split(), float).std() == pytest.approx(1, abs=0.1)
    assert "x.max() < 100" in "".join(lines)


class Detector(nn.Module):
    def forward(self, corners, scores):
        boxes = torch.cat([corners, corners + 1], 1)[scores > 0]
        kept = nms(boxes, scores[scores > 0], 0.3)
        return {"boxes": boxes[kept], "places": kept}


def test_a_detector_with_counts(exported, run):
    loaded = exported(Detector(), (torch.randn(20, 2), torch.randn(20)), fp16=False)
    trials = [(torch.randn(20, 2), torch.randn(20)), (torch.randn(20, 2), -torch.ones(20))]
    steps = (
        f"{given('corners', corners)} {given('scores', scores)} {RUN} print(out.boxes);"
        "print(out.places);"
        for corners, scores in trials
    )
    lines = iter(run(START + "".join(steps)))
    for trial in trials:
        assert_printed(lines, loaded(*trial).values())


def t5():
    sizes = dict(vocab_size=96, d_model=16, d_kv=4, d_ff=32, num_layers=1)
    return lively(T.T5ForConditionalGeneration(T.T5Config(**sizes, decoder_start_token_id=0)))


@pytest.mark.parametrize("make", [llama, t5])
def test_a_generator(make, exported, run):
    loaded, prompt = exported(make(), task="generate"), [5, 17, 40, 9, 33]

    def answer(ids=prompt, **settings):
        return " ".join(map(str, loaded.stream([ids], **settings)))

    assert run(None, *prompt)[0].strip() == answer()
    long = list(range(3, 90)) * 2
    go = f"MUST(model.generate({listed(prompt)}, ids)); print(ids);"
    lines = run(f"""
        MUST(model.load()); patcher::Ids ids; model.settings.max_new_tokens = 12;
        MUST(model.generate(patcher::Ids{listed(long)}, ids)); print(ids);
        model.settings.repetition_penalty = 1.6; model.settings.no_repeat_ngram_size = 2; {go}
        model.settings.do_sample = true; model.settings.temperature = 3;
        model.seed(1); {go} model.seed(1); {go} {go}
        FAILS(model.generate(patcher::Ids{{96}}, ids));
    """)
    plain, penalised, a, b, c, complaint = map(str.strip, lines)
    assert plain == answer(long, max_new_tokens=12)
    assert penalised == answer(max_new_tokens=12, repetition_penalty=1.6, no_repeat_ngram_size=2)
    assert a == b != c
    assert "within [0, 95]" in complaint


def test_a_pipeline_with_two_methods_and_its_travelling_cases(run, tmp_path):
    net = nn.Sequential(nn.Linear(4, 4), nn.Tanh())

    def refine(x, steps):
        for _ in range(steps):
            x = net(x) + 0.1 * torch.randn_like(x)
        return x

    x, options = torch.randn(1, 4), {"task": "pipeline", "fp16": False, "cpp": True}
    methods, inputs = {"refine": refine, "once": net}, {"refine": (x, 4), "once": (x,)}
    patcher.export(methods, tmp_path / "m.pt", inputs, choices={"steps": [7]}, **options)
    lines = run(f"""
        MUST(model.load()); m_ncnn::refine::Inputs in; m_ncnn::refine::Outputs out;
        {given("x", x)} in.steps = 7; model.seed(5); {RUN} print(out.output);
    """)
    assert_printed(iter(lines), patcher.load(tmp_path / "m", seed=5)["refine"](x, 7).values())
    build = tmp_path / "m_cpp" / "build"
    subprocess.run(["cmake", "--build", build, "--target", "check"], check=True)
    assert subprocess.call([build / "check", tmp_path], env=ENVIRONMENT) == 0
    (tmp_path / "m_cpp/cases/0.out").write_bytes((tmp_path / "m_cpp/cases/1.out").read_bytes())
    assert subprocess.call([build / "check", tmp_path], env=ENVIRONMENT) == 1


def test_stems_that_are_not_latin_get_namespaces_of_their_own():
    names = [namespace_of(stem) for stem in ("模型", "网络", "modèle")]
    assert names == ["u6a21_u578b_ncnn", "u7f51_u7edc_ncnn", "modele_ncnn"]


def test_any_names_become_different_identifiers():
    names = ["int", "Int", "1st", "", "é", "a.b", "a b", "NULL"]
    assert identifiers(names) == ["int_", "int_2", "n1st", "unnamed", "e", "a_b", "a_b_2", "null"]
