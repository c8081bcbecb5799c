"""How time and memory grow with ten times the input, for files made from small examples."""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from measuring import in_child, median_seconds, memory_of, print_table

import patcher

torch.manual_seed(0)
WINDOW = torch.hann_window(1024)
gain, head = torch.nn.Conv1d(513, 513, 1), torch.nn.Conv1d(80, 1026, 1)


def denoiser(x: torch.Tensor) -> torch.Tensor:
    z = torch.stft(x, 1024, 256, window=WINDOW, return_complex=True)
    return torch.istft(z * gain(z.abs()).sigmoid(), 1024, 256, window=WINDOW, length=x.shape[-1])


def vocoder(mel: torch.Tensor) -> torch.Tensor:
    level, phase = head(mel).chunk(2, 1)
    frames = torch.fft.irfft(torch.polar(level.exp(), phase), 1024, 1) * WINDOW[:, None]
    return F.fold(frames, (1, mel.shape[-1] * 256 + 768), (1, 1024), stride=(1, 256))


def keypoints(heat: torch.Tensor) -> torch.Tensor:
    rows, columns = torch.where((heat == F.max_pool2d(heat, 9, 1, 4))[0])
    return heat[0, rows, columns].sort(descending=True).values[:256]


# The shapes of two examples, of a usual input, and of one with ten times its elements.
SHAPES = {
    denoiser: [(1, 4000), (1, 6400), (1, 96_000), (1, 960_000)],
    vocoder: [(1, 80, 24), (1, 80, 40), (1, 80, 190), (1, 80, 1900)],
    keypoints: [(1, 96, 96), (1, 128, 160), (1, 240, 320), (1, 768, 1000)],
}


def runner(stem: Any, shape: Any) -> Any:
    loaded, x = patcher.load(stem, threads=1), torch.rand(shape).numpy()
    return lambda: loaded(x)


def main(folder: str) -> None:
    rows = []
    for model, (first, second, *sizes) in SHAPES.items():
        stem = Path(folder, model.__name__)
        patcher.export(model, f"{stem}.pt", torch.rand(first), torch.rand(second), fp16=False)
        runs = {str(size): runner(stem, size) for size in sizes}
        short, long = median_seconds(runs, 9, time.process_time).values()
        small, large = (in_child(__file__, stem, [*size])["run MiB"] for size in sizes)
        rows.append((model.__name__, short * 1e3, long / short, small, large / small))
    print_table(("Model", "ms", "Ten times the input", "MiB", "Ten times the input"), rows)


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps({"run MiB": memory_of(runner(sys.argv[1], json.loads(sys.argv[2])))}))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(scratch)
