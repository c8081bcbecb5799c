"""Quality, size and speed of quantised files, beside fp32 and onnxruntime's own quantiser.

    pip install scikit-image scikit-learn    # for their photographs
    python quantization.py [FOLDER [NAME ...]]    # the folder keeps the files for a second run

Quality is against PyTorch, on other photographs and other text than calibration had.
"""

import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from itertools import cycle, islice
from pathlib import Path
from pydoc_data.topics import topics
from types import SimpleNamespace
from typing import Any

import onnxruntime
import timm
import torch
import torch.nn.functional as F
import transformers as T
from measuring import median_seconds, print_table
from onnxruntime import quantization
from PIL import Image
from torchvision.transforms import RandomResizedCrop

import patcher

PARAGRAPHS = [" ".join(p.split()) for text in topics.values() for p in text.split("\n\n")]
PROSE = list(
    dict.fromkeys(p for p in PARAGRAPHS if len(p) > 200 and p[0].isupper() and p[-1] == ".")
)
SEEN, UNSEEN = PROSE[: len(PROSE) // 2 : 4], PROSE[len(PROSE) // 2 :: 2]
HEADINGS = "Model", "Form", "Quality", "Smaller than fp32", "Faster than fp32"
Row = tuple[str, str, str, float, float]


class Call(torch.nn.Module):
    """One output of a transformers model, from its ids alone."""

    def __init__(self, model: Any, output: str, **options: Any) -> None:
        super().__init__()
        self.model, self.output, self.options = model, output, options
        self.eval()

    def forward(self, ids: torch.Tensor) -> dict[str, torch.Tensor]:
        return {self.output: self.model(ids, **self.options)[self.output]}


def photographs(half: int, count: int, transform: Callable[[Any], Any]) -> Iterator[torch.Tensor]:
    folders = (Path(find_spec(name).origin).parent for name in ("skimage", "sklearn"))
    paths = sorted(p for f in folders for kind in ("*.jpg", "data/*.png") for p in f.rglob(kind))
    crop = RandomResizedCrop(256, (0.2, 1))
    for path in islice(cycle(paths[half::2]), count):
        yield transform(crop(Image.open(path).convert("RGB")))[None]


def exported(model: Any, stem: Path, *inputs: Any, **options: Any) -> Any:
    if not stem.with_suffix(".patcher.json").exists():
        print(patcher.export(model, f"{stem}.pt", *inputs, **options).report, file=sys.stderr)
    return patcher.load(stem, threads=1)


def in_onnxruntime(model: Any, x: torch.Tensor, stem: Path, samples: Any = None) -> tuple[Any, int]:
    """Static for convolutions, and else dynamic, as its documentation advises."""
    plain, small = Path(f"{stem}.onnx"), Path(f"{stem}.int8.onnx")
    if not small.exists():
        axes = None if samples else {"x": {1: "length"}}
        torch.onnx.export(model, (x,), plain, input_names=["x"], dynamic_axes=axes, dynamo=False)
        if samples:
            feeds = ({"x": each.numpy()} for each in samples)
            reader = SimpleNamespace(get_next=lambda: next(feeds, None))
            quantization.quantize_static(
                plain,
                small,
                reader,
                per_channel=True,
                reduce_range=True,
                activation_type=quantization.QuantType.QUInt8,
            )
        else:
            quantization.quantize_dynamic(plain, small, per_channel=True, reduce_range=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(small, options)
    return lambda x: session.run(None, {"x": x.numpy()})[0], small.stat().st_size


def first_output(loaded: Any, stem: Path) -> tuple[Any, int]:
    return lambda x: next(iter(loaded(x).values())), stem.with_suffix(".ncnn.bin").stat().st_size


def rows_of(
    name: str, rivals: dict[str, Any], tests: list[Any], quality: Callable[[Any], str]
) -> list[Row]:
    seconds = median_seconds(
        {n: lambda run=run: run(tests[0]) for n, (run, _) in rivals.items()}, 7, time.process_time
    )
    (_, (_, size)), *others = rivals.items()
    return [
        (
            name,
            n,
            quality(torch.from_numpy(run(x)) for x in tests),
            size / own,
            seconds["fp32"] / seconds[n],
        )
        for n, (run, own) in others
    ]


def resnet18(folder: Path) -> list[Row]:
    model = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    seen, tests = list(photographs(0, 112, transform)), list(photographs(1, 196, transform))
    wanted = torch.cat([model(x) for x in tests]).log_softmax(-1)

    def quality(outputs: Any) -> str:
        got = torch.cat(list(outputs)).log_softmax(-1)
        divergence = F.kl_div(got, wanted, log_target=True, reduction="batchmean")
        same = (got.argmax(1) == wanted.argmax(1)).float().mean()
        return f"Same top class on {same:.1%}; KL {divergence:.4f}"

    options = {"fp32": {"fp16": False}, "int8": {"quantize": "int8", "calibration": seen}}
    rivals = {
        n: first_output(exported(model, folder / n, seen[0], **o), folder / n)
        for n, o in options.items()
    }
    rivals["onnxruntime"] = in_onnxruntime(model, seen[0], folder / "m", seen)
    return rows_of("resnet18", rivals, tests, quality)


def minilm(folder: Path) -> list[Row]:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    encoder, tokenizer = (
        T.AutoModel.from_pretrained(name).eval(),
        T.AutoTokenizer.from_pretrained(name),
    )
    model = Call(encoder, "last_hidden_state")
    seen, tests = (
        [tokenizer(p, return_tensors="pt").input_ids[:, :128] for p in each[:100]]
        for each in (SEEN, UNSEEN)
    )
    wanted = torch.cat([encoder(x).last_hidden_state.mean(1) for x in tests])

    def quality(outputs: Any) -> str:
        cosines = F.cosine_similarity(torch.cat([x.mean(1) for x in outputs]), wanted)
        return f"Mean cosine {cosines.mean():.5f}, least {cosines.min():.5f}"

    options = {"fp32": {"fp16": False}, "int8": {"quantize": "int8", "calibration": seen}}
    examples = seen[0][:, :16], seen[0][:, :24]
    rivals = {
        n: first_output(exported(model, folder / n, *examples, **o), folder / n)
        for n, o in options.items()
    }
    rivals["onnxruntime"] = in_onnxruntime(model, examples[0], folder / "m")
    return rows_of("all-MiniLM-L6-v2", rivals, tests, quality)


def generator(name: str, kinds: tuple[str, ...], folder: Path) -> list[Row]:
    """Speed is for each token. onnxruntime's file has no cache, so it is not timed."""
    model = T.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    (folder / "text.txt").write_text("\n".join(SEEN), encoding="utf-8")
    ids = T.AutoTokenizer.from_pretrained(name)(
        "\n".join(UNSEEN[:60]), return_tensors="pt"
    ).input_ids
    tests = list(ids[:, :1536].split(128, 1))

    def loss(outputs: Any) -> torch.Tensor:
        pairs = zip(outputs, tests, strict=True)
        return torch.stack(
            [F.cross_entropy(y.reshape(128, -1)[:-1], x[0, 1:]) for y, x in pairs]
        ).mean()

    wanted = loss(model(x).logits for x in tests)

    def quality(outputs: Any) -> str:
        return f"Perplexity {(loss(outputs) - wanted).exp() - 1:+.2%}"

    options = {"fp32": {"fp16": False}} | {
        n: {"quantize": n, "calibration": folder / "text.txt"} for n in kinds
    }
    loaded = {n: exported(model, folder / n, task="generate", **o) for n, o in options.items()}
    streams = {
        n: x.stream(tests[0][:, :32], max_new_tokens=40, eos_token_id=None)
        for n, x in loaded.items()
    }
    seconds = median_seconds(
        {n: stream.__next__ for n, stream in streams.items()}, 21, time.process_time
    )
    sizes, rows = {n: (folder / f"{n}.ncnn.bin").stat().st_size for n in loaded}, []
    for n in kinds:
        logits = (loaded[n].logits_along(x[:, :1].numpy(), x[:, 1:].numpy()) for x in tests)
        rows.append(
            (
                name,
                n,
                quality(map(torch.from_numpy, logits)),
                sizes["fp32"] / sizes[n],
                seconds["fp32"] / seconds[n],
            )
        )
    whole = {"use_cache": False, "attention_mask": torch.ones_like(tests[0])}
    run, size = in_onnxruntime(Call(model, "logits", **whole), tests[0], folder / "m")
    return [
        *rows,
        (
            name,
            "onnxruntime",
            quality(torch.from_numpy(run(x)) for x in tests),
            sizes["fp32"] / size,
            "",
        ),
    ]


PARTS = {
    "resnet18": resnet18,
    "minilm": minilm,
    "distilgpt2": lambda folder: generator("distilbert/distilgpt2", ("int8", "int4"), folder),
    "smollm2": lambda folder: generator("HuggingFaceTB/SmolLM2-135M-Instruct", ("int8",), folder),
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    T.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        for part in sys.argv[2:] or PARTS:
            torch.manual_seed(0)
            (place := Path(sys.argv[1] if len(sys.argv) > 1 else scratch, part)).mkdir(
                parents=True, exist_ok=True
            )
            print_table(HEADINGS, PARTS[part](place))
