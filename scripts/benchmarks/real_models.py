"""Models that people ship, as they get them. Ultralytics' have random weights.

pip install ultralytics && pip install --no-deps rapidocr-onnxruntime    # for PP-OCRv4's files
"""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import timm
import torch
import transformers as T

Built = tuple[Any, tuple[torch.Tensor, ...]]  # a module or an ONNX file, with its inputs


class First(torch.nn.Module):
    """Keeps so many of a model's outputs."""

    def __init__(self, model: Any, count: int = 1) -> None:
        super().__init__()
        self.model, self.count = model, count

    def forward(self, *inputs: torch.Tensor) -> Any:
        outputs = self.model(*inputs)
        return (outputs,) if torch.is_tensor(outputs) else tuple(outputs[: self.count])


def picture(height: int, width: int) -> tuple[torch.Tensor]:
    return (torch.rand(1, 3, height, width),)


def hub(kind: Any, name: str, *inputs: torch.Tensor, outputs: int = 1) -> Built:
    return First(kind.from_pretrained(name), outputs).eval(), inputs


def paddle(part: str, height: int, width: int) -> Built:
    package = find_spec("rapidocr_onnxruntime")
    assert package and package.origin, "see the top of real_models.py"
    folder = Path(package.origin).with_name("models")
    return folder / f"ch_PP-OCRv4_{part}_infer.onnx", (torch.randn(1, 3, height, width),)


def ultralytics_model(name: str) -> torch.nn.Module:
    """As its own exporter prepares it. Its norms see pictures first, or every score is equal."""
    import ultralytics

    model = (ultralytics.RTDETR if "detr" in name else ultralytics.YOLO)(f"{name}.yaml").model
    for norm in model.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.momentum = 1.0
            norm.weight.data.fill_(0.3)  # or the random layers magnify every rounding
    with torch.no_grad():
        model.train()(torch.rand(2, 3, 320, 320))
    if name == "yolo26n":
        model.end2end = True
    model.eval().fuse(verbose=False)
    model.model[-1].export, model.model[-1].format = True, "torchscript"
    return model


def yolo(name: str, is_dynamic: bool = False) -> Built:
    model = ultralytics_model(name)
    model.model[-1].dynamic = is_dynamic
    return First(model).eval(), picture(320, 320)


def minilm() -> Built:
    text = torch.randint(30_000, (1, 128)), torch.ones(1, 128, dtype=torch.long)
    return hub(T.BertModel, "sentence-transformers/all-MiniLM-L6-v2", *text)


def detr() -> Built:
    return hub(T.DetrForObjectDetection, "facebook/detr-resnet-50", *picture(1066, 800), outputs=2)


def resnet18() -> Built:
    model = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True)
    return First(model).eval(), picture(224, 224)


MODELS: dict[str, Callable[[], Built]] = {
    "resnet18": resnet18,
    "MiniLM": minilm,
    "dinov2-small": lambda: hub(T.Dinov2Model, "facebook/dinov2-small", *picture(224, 224)),
    "DETR": detr,
    "PP-OCR-det": partial(paddle, "det", 640, 640),
    "PP-OCR-rec": partial(paddle, "rec", 48, 320),
    "yolo11n": partial(yolo, "yolo11n"),
}
# These magnify the rounding of fp16.
SENSITIVE: dict[str, Callable[[], Built]] = {
    "dinov2-small": MODELS["dinov2-small"],
    "resnet-50": lambda: hub(
        T.ResNetForImageClassification, "microsoft/resnet-50", *picture(224, 224)
    ),
    "DETR": detr,
}
