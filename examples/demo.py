"""A small text classifier that stock pnnx cannot convert, though it exits with 0.

python examples/demo.py FOLDER                       # what stock pnnx makes of it
pnnx-patcher convert examples/demo.py:classifier     # files that work
"""

import subprocess
import sys
import warnings
from pathlib import Path

import ncnn
import pnnx
import torch
from torch import Tensor, nn


class Classifier(nn.Module):
    def __init__(self, words: int = 1000, width: int = 32, labels: int = 10) -> None:
        super().__init__()
        self.embed = nn.Embedding(words, width)
        self.project = nn.Linear(width, 3 * width)
        self.head = nn.Linear(width, labels)

    def forward(self, ids: Tensor, mask: Tensor) -> dict[str, Tensor]:
        x = self.embed(ids)
        x = (x - x.mean(-1, keepdim=True)) / x.std(-1, keepdim=True)
        q, k, v = self.project(x).chunk(3, -1)
        scores = (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(mask[:, None] == 0, -torch.inf)
        x = scores.softmax(-1) @ v
        pooled = (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        logits = self.head(pooled)
        return {"logits": logits, "label": logits.argmax(-1)}


def classifier() -> tuple[nn.Module, tuple[Tensor, Tensor]]:
    torch.manual_seed(0)
    mask = (torch.arange(16) < 11).long()[None]
    return Classifier().eval(), (torch.randint(1000, (1, 16)), mask)


def show_stock_pnnx(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    model, inputs = classifier()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.jit.trace(model, inputs, strict=False).save(folder / "classifier.pt")
    command = [pnnx.EXEC_PATH, "classifier.pt", "inputshape=[1,16]i64,[1,16]i64"]
    status = subprocess.run(command, cwd=folder, capture_output=True).returncode
    print(f"Stock pnnx exits with {status}.")
    lines = (folder / "classifier.ncnn.param").read_text().splitlines()[2:]
    kinds = {line.split()[0] for line in lines}
    foreign = sorted(kind for kind in kinds if ncnn.layer_to_index(kind) < 0)
    print(f"Layers in its file that ncnn does not have: {', '.join(foreign) or 'none'}")


if __name__ == "__main__":
    show_stock_pnnx(Path(sys.argv[1] if len(sys.argv) > 1 else "."))
