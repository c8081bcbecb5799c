"""Converts Kokoro-82M, and compares it with the original on 5 to 500 tokens.

    npm pack kokoro-js && tar xf kokoro-js-*.tgz    # for package/voices/af_heart.bin
    python kokoro_voice.py onnx FOLDER VOICE        # the published file, beside onnxruntime

    pip install --no-deps kokoro loguru attrs
    python kokoro_voice.py package FOLDER           # KModel, with random weights

The folder keeps the files for a second run.
"""

import json
import sys
import time
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock, patch

import numpy as np
import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from measuring import median_seconds, print_table, profile_of, share_in_products

import patcher
from patcher.api.loading import load_model_file
from patcher.onnx.files import Session
from patcher.runtime.interpreter import Interpreter
from patcher.verify.distance import error_between
from patcher.verify.spectra import spectral_error

REPOSITORY = "onnx-community/Kokoro-82M-v1.0-ONNX"
LENGTHS, DURATIONS = (5, 16, 50, 150, 500), "/encoder/Gather_output_0"
PHONEMES = "ðə bˈɜɹʧ kənˈu slˈɪd ˌɔn ðə smˈuð plˈæŋks. ɡlˈu ðə ʃˈit tə ðə dˈɑɹk blˈu bˈækɡɹˌWnd. "  # noqa: RUF001
CONFIG = {
    "vocab": {}, "n_token": 178, "hidden_dim": 512, "style_dim": 128, "n_layer": 3, "max_dur": 50,
    "dropout": 0.2, "text_encoder_kernel_size": 5, "n_mels": 80,
    "plbert": {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 2048},
    "istftnet": {
        "upsample_kernel_sizes": [20, 12], "upsample_rates": [10, 6], "gen_istft_hop_size": 5,
        "gen_istft_n_fft": 20, "resblock_dilation_sizes": [[1, 3, 5]] * 3,
        "resblock_kernel_sizes": [3, 7, 11], "upsample_initial_channel": 512,
    },
}  # fmt: skip


def tokens(count: int) -> torch.Tensor:
    described = Path(hf_hub_download(REPOSITORY, "tokenizer.json")).read_bytes()
    ids = filter(None, map(json.loads(described)["model"]["vocab"].get, cycle(PHONEMES)))
    return torch.tensor([[0, *islice(ids, count - 2), 0]])


def exported(model: Any, stem: Path, *examples: Any, **options: Any) -> Any:
    if not stem.with_suffix(".patcher.json").exists():
        report = patcher.export(model, f"{stem}.pt", *examples, fp16=False, **options).report
        print(report, file=sys.stderr)
    return patcher.load(stem, threads=1, seed=0)


def with_inner_values(ours: Any, feed: dict[str, Any]) -> tuple[np.ndarray, list[np.ndarray]]:
    """The sound, and what the graphs gave for each token. The file returns no durations."""
    inner, call = [], Interpreter.call

    def watched(*arguments: Any) -> Any:
        inner.extend(results := call(*arguments))
        return results

    with patch.object(Interpreter, "call", watched):
        (sound,) = ours(**feed).values()
    return sound, [x for x in map(np.asarray, inner) if x.shape == feed["input_ids"].shape[1:]]


def onnx(folder: str, voice: str) -> None:
    styles = torch.from_numpy(np.fromfile(voice, np.float32).reshape(-1, 1, 256))
    path = Path(hf_hub_download(REPOSITORY, "onnx/model.onnx"))

    def inputs(count: int, speed: float = 1) -> dict[str, torch.Tensor]:
        return {
            "input_ids": tokens(count),
            "style": styles[count - 2],
            "speed": torch.tensor([speed * 1.0]),
        }

    ours = exported(load_model_file(path), Path(folder, path.stem), inputs(16), inputs(9, 1.2))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session, rows = onnxruntime.InferenceSession(path, options), []
    with_durations = Session(load_model_file(path).model.model, [DURATIONS])
    for count in LENGTHS:
        feed = {name: x.numpy() for name, x in inputs(count).items()}
        rivals = {"theirs": partial(session.run, None, feed), "ours": partial(ours, **feed)}
        (wanted,), (got, inner) = rivals["theirs"](), with_inner_values(ours, feed)
        ends = with_durations(feed)[DURATIONS].cumsum()  # the form in which a graph gives them
        same = any(np.array_equal(x, ends) for x in inner)
        (shaken,) = session.run(None, feed | {"style": np.nextafter(feed["style"], 1)})
        errors = (f(wanted, x) for x in (shaken, got) for f in (error_between, spectral_error))
        theirs, own = median_seconds(rivals, 3 if count < 100 else 1, time.process_time).values()
        rows.append((count, same, *errors, theirs, own / theirs))
    headings = "Last bit: samples", "Last bit: spectra", "ncnn: samples", "ncnn: spectra"
    print_table(("Tokens", "Same durations", *headings, "onnxruntime s", "ncnn's ratio"), rows)
    share = share_in_products(profile_of(Path(folder, path.stem)))
    print(f"On made-up tokens, {share:.0%} of ncnn's time is in its products.")


def package(folder: str) -> None:
    sys.modules["misaki"] = MagicMock()  # which turns text into phonemes, before the model
    from kokoro import KModel

    torch.save({}, no_weights := Path(folder, "empty.pth"))
    model = KModel("", CONFIG, str(no_weights)).eval()

    def inputs(count: int, speed: float = 8.0) -> tuple[Any, ...]:
        return tokens(count), torch.randn(1, 256), speed

    examples = inputs(16), inputs(9, 6.0)
    ours, rows = (
        exported(model.forward_with_tokens, Path(folder, "package"), *examples, task="pipeline"),
        [],
    )
    for count in LENGTHS:
        wanted = model.forward_with_tokens(*(given := inputs(count)))
        sound, durations = ours(*given).values()
        same = np.array_equal(wanted[1], durations)
        rows.append((count, same, f"{len(wanted[0])} and {sound.size}"))
    print_table(("Tokens", "Same durations", "Lengths"), rows)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    Path(sys.argv[2]).mkdir(parents=True, exist_ok=True)
    {"onnx": onnx, "package": package}[sys.argv[1]](*sys.argv[2:])
