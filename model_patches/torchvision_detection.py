"""torchvision's detectors. They filter each class or level apart, and suppress among all that is
left. Here one list holds the best candidates, and a guard says when it was too short."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from patcher import assume, module_patch

_HOME = "torchvision.models.detection"
_WHY = "padded, its filters would leave tens of thousands of boxes to suppress"
_LEAST_CANDIDATES = 1024
_GROUPS_IN_A_ROW = 16

Candidates = tuple[Tensor, Tensor, Tensor]  # boxes, scores and labels


def _apart(boxes: Tensor, groups: Tensor) -> Tensor:
    """Each group in a cell of a grid. In one row, far cells would lose the last bits of a box."""
    cells = torch.stack([groups % _GROUPS_IN_A_ROW, groups // _GROUPS_IN_A_ROW], 1).repeat(1, 2)
    return boxes + cells * (F.pad(boxes.abs().flatten(), (0, 1)).max() * 2 + 1)


@module_patch("torchvision.ops.boxes:batched_nms", why="it loops over the groups that occur")
def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    return torch.ops.torchvision.nms(_apart(boxes, idxs), scores, iou_threshold)


def _survivors(boxes: Tensor, is_valid: Tensor, overlap: float) -> Tensor:
    """Their places, among boxes that run from the best down. One of no size suppresses none."""
    order = -torch.arange(boxes.shape[0]).float()
    return torch.ops.torchvision.nms(boxes * is_valid[:, None], order, overlap)


def _clipped(boxes: Tensor, image: Sequence[Any]) -> Tensor:
    limits = torch.stack([torch.zeros(()) + side for side in (*image, *image)][::-1])
    return torch.minimum(boxes.relu(), limits)


def _is_large(boxes: Tensor, least: float) -> Tensor:
    return (boxes[..., 2:] - boxes[..., :2]).amin(-1) >= least


def _top(scores: Tensor, count: int) -> Any:
    return scores.topk(torch.sym_min(count, scores.shape[0]))


def _best(scores: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Of [anchors, classes]: the highest scores, their anchors and their classes."""
    values, places = _top(scores.flatten(), count)
    return values, places // scores.shape[1], places % scores.shape[1]


def _merged(parts: Sequence[Candidates], count: int) -> tuple[Candidates, bool]:
    """The best of all, and whether that left none out."""
    boxes, scores, labels = (torch.cat(each) for each in zip(*parts, strict=True))
    values, places = _top(scores, count)
    is_all = isinstance(scores.shape[0], int) and scores.shape[0] <= count
    return (boxes[places], values, labels[places]), is_all


def _length(owner: Any) -> int:
    per_group = getattr(owner, "topk_candidates", 0)
    return max(_LEAST_CANDIDATES, 4 * owner.detections_per_img, 3 * per_group)


def _detections(
    owner: Any, found: Candidates, is_all: bool, is_allowed: Any = True
) -> dict[str, Tensor]:
    boxes, scores, labels = found
    is_valid = (scores > owner.score_thresh) & is_allowed
    kept = _survivors(_apart(boxes, labels), is_valid, owner.nms_thresh)
    kept = kept[is_valid[kept]][: owner.detections_per_img]
    if not is_all:
        is_full = torch.ones_like(kept).sum() == owner.detections_per_img
        assume(
            is_full | (scores[-1] <= owner.score_thresh),
            f"every detection is among the best {_length(owner):,} boxes, as a higher score_thresh "
            "or a lower detections_per_img ensures",
        )
    return {"boxes": boxes[kept], "scores": scores[kept], "labels": labels[kept]}


@module_patch(f"{_HOME}.ssd:SSD.postprocess_detections", why=_WHY)
def ssd_detections(ssd: Any, outputs: Any, anchors: Any, image_shapes: Any) -> Any:
    def detect(offsets: Tensor, logits: Tensor, priors: Tensor, image: Any) -> Any:
        boxes = _clipped(ssd.box_coder.decode_single(offsets, priors), image)
        scores, most = logits.softmax(-1)[:, 1:], ssd.topk_candidates
        classes = torch.arange(scores.shape[1])
        if len(classes) * most <= 2 * _length(ssd):
            values, rows = scores.T.topk(min(most, scores.shape[0]))
            part = boxes[rows.flatten()], values.flatten(), classes[:, None].expand_as(rows) + 1
            return _detections(ssd, *_merged([(*part[:2], part[2].flatten())], rows.numel()))
        values, rows, labels = _best(scores, _length(ssd))
        is_own = labels[:, None] == classes
        is_allowed = (is_own.cumsum(0) * is_own).sum(1) <= most
        return _detections(ssd, (boxes[rows], values, labels + 1), False, is_allowed)

    return [*map(detect, outputs["bbox_regression"], outputs["cls_logits"], anchors, image_shapes)]


@module_patch(
    f"{_HOME}.retinanet:RetinaNet.postprocess_detections",
    f"{_HOME}.fcos:FCOS.postprocess_detections",
    why=_WHY,
)
def pyramid_detections(model: Any, outputs: Any, anchors: Any, image_shapes: Any) -> Any:
    has_centres = "bbox_ctrness" in outputs
    decode = model.box_coder.decode if has_centres else model.box_coder.decode_single

    def on_level(index: int, level: int) -> Candidates:
        scores = outputs["cls_logits"][level][index]
        if has_centres:
            scores = scores.sigmoid() * outputs["bbox_ctrness"][level][index].sigmoid()
        values, rows, labels = _best(scores, model.topk_candidates)
        boxes = decode(outputs["bbox_regression"][level][index][rows], anchors[index][level][rows])
        scores = values.sqrt() if has_centres else values.sigmoid()
        return _clipped(boxes, image_shapes[index]), scores, labels

    levels = range(len(outputs["cls_logits"]))
    images = ([on_level(index, level) for level in levels] for index in range(len(image_shapes)))
    return [_detections(model, *_merged(parts, _length(model))) for parts in images]


@module_patch(f"{_HOME}.rpn:RegionProposalNetwork.filter_proposals", why=_WHY)
def region_proposals(
    rpn: Any, proposals: Tensor, objectness: Tensor, image_shapes: Any, per_level: list[int]
) -> tuple[list[Tensor], list[Tensor]]:
    def on_level(boxes: Tensor, logits: Tensor, image: Any) -> Candidates:
        values, places = _top(logits, rpn.pre_nms_top_n())
        boxes, scores = _clipped(boxes[places], image), values.sigmoid()
        is_valid = _is_large(boxes, rpn.min_size) & (scores >= rpn.score_thresh)
        survivors = _survivors(boxes, is_valid, rpn.nms_thresh)
        is_kept = torch.zeros_like(scores).index_fill(0, survivors, 1) * is_valid
        return boxes, scores * is_kept + (is_kept - 1), places

    all_boxes, all_scores = [], []
    rows = objectness.detach().reshape(proposals.shape[0], -1)
    for boxes, logits, image in zip(proposals, rows, image_shapes, strict=True):
        levels = zip(boxes.split(per_level), logits.split(per_level), strict=True)
        parts = [on_level(*level, image) for level in levels]
        (boxes, scores, _), _ = _merged(parts, rpn.post_nms_top_n())
        is_kept = scores >= 0
        all_boxes.append(boxes[is_kept])
        all_scores.append(scores[is_kept])
    return all_boxes, all_scores


@module_patch("torchvision.ops.poolers:_multiscale_roi_align", why="it scatters each level's boxes")
def pyramid_roi_align(
    features: list[Tensor], boxes: list[Tensor], size: Any, ratio: int, scales: Any, mapper: Any
) -> Any:
    regions = torch.cat([F.pad(each, (1, 0), value=image) for image, each in enumerate(boxes)])
    levels = mapper(boxes)[:, None] if features[1:] else torch.zeros(())

    def on_level(level: int, x: Tensor, scale: float) -> Tensor:
        """The boxes of the other levels are moved outside the picture, and so give zeros."""
        own = torch.where(levels == level, regions, torch.tensor([0, *[-4 / scale] * 4]))
        return torch.ops.torchvision.roi_align(x, own, scale, *size, ratio, False)

    first, *others = map(on_level, range(len(features)), features, scales)
    return sum(others, first)


@module_patch(f"{_HOME}.roi_heads:RoIHeads.postprocess_detections", why=_WHY)
def region_detections(
    heads: Any, logits: Tensor, offsets: Tensor, proposals: list[Tensor], image_shapes: Any
) -> Any:
    def detect(logits: Tensor, offsets: Tensor, regions: Tensor, image: Any) -> Any:
        classes, count = logits.shape[1] - 1, _length(heads)
        boxes = _clipped(heads.box_coder.decode_single(offsets[:, 4:], regions).view(-1, 4), image)
        scores = logits.softmax(-1)[:, 1:].flatten() * _is_large(boxes, 1e-2)
        # With these there are always enough, however few regions there are.
        values, places = F.pad(scores, (0, count), value=-1).topk(count)
        found = F.pad(boxes, (0, 0, 0, count))[places], values, places % classes + 1
        return _detections(heads, found, False).values()

    sizes = [regions.shape[0] for regions in proposals]
    images = map(detect, logits.split(sizes), offsets.split(sizes), proposals, image_shapes)
    return tuple(map(list, zip(*images, strict=True)))
