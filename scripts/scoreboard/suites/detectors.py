"""torchvision's detectors with their post-processing, and random weights."""

from functools import partial

import torch
from torchvision.models import detection

SIDE = 320
_SMALL = dict(weights_backbone=None, num_classes=5, min_size=SIDE, max_size=SIDE)
MAKERS = {
    "ssdlite": partial(
        detection.ssdlite320_mobilenet_v3_large, weights_backbone=None, num_classes=5
    ),
    "retinanet": partial(detection.retinanet_resnet50_fpn, **_SMALL, score_thresh=0.01),
    "fcos": partial(detection.fcos_resnet50_fpn, **_SMALL, score_thresh=0.05),
    "faster_rcnn": partial(detection.fasterrcnn_mobilenet_v3_large_320_fpn, **_SMALL),
}


def detector(name: str) -> torch.nn.Module:
    """Its norms see pictures first, or every score of a class is the same."""
    torch.manual_seed(0)
    model = MAKERS[name]().eval()
    for norm in model.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.train().momentum = None
    with torch.no_grad():
        model(list(torch.rand(4, 3, SIDE, SIDE)))
    return model.eval().requires_grad_(False)
