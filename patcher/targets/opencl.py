"""Checks each tensor against an OpenCL device's largest image, by each runtime's own layout."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import ClassVar, Literal

import torch
from torch.fx import Node

from patcher.graph.ir import Program, constant_of, family_of, origin_of, type_of
from patcher.graph.types import TensorType
from patcher.report.findings import Finding
from patcher.report.summary import Report, TargetResult
from patcher.shapes.probe import Axis, Probe, Types, types_of, with_sizes
from patcher.sources.subject import Subject
from patcher.targets.half_precision import half_risks, risk_findings
from patcher.targets.target import ModelForms, Target

aten = torch.ops.aten

Shape = Sequence[int]
Image = tuple[int, int]  # width and height

_KERNEL_USERS = {aten.conv1d, aten.conv2d, aten.convolution, aten._convolution, aten.linear}
_NEAREST_VALID = 64


def quarter(channels: int) -> int:
    return -(-channels // 4)


class OpenCl(Target, ABC):
    severity: ClassVar[Literal["error", "warning"]]
    consequence: ClassVar[str]
    remedy: ClassVar[str]
    full_precision: ClassVar[str]

    @abstractmethod
    def tensor_image(self, shape: Shape) -> Image: ...

    @abstractmethod
    def kernel_image(self, outputs: int, inputs: int, height: int, width: int) -> Image: ...

    def depthwise_image(self, channels: int, multiplier: int, height: int, width: int) -> Image:
        return self.kernel_image(channels * multiplier, 1, height, width)

    def check_model(self, model: ModelForms) -> Report:
        report = _check_images(model.subject, self)
        risks = half_risks(model.program(), model.subject.examples[0])
        return report + Report(risk_findings(risks, self.full_precision))


def _check_images(subject: Subject, target: OpenCl) -> Report:
    """At the larger example. `Probe` gives shapes without running the model."""
    probe, limit = Probe(subject), (target.limits["image_width"], target.limits["image_height"])
    types = types_of(max(subject.examples, key=lambda inputs: sum(x.numel() for x in inputs)))

    @cache  # the search rounds many sizes to the same one
    def oversized(types: Types) -> list[tuple[Node, Shape, Image, bool]] | None:
        program = probe.run(types)
        if not isinstance(program, Program):
            return None
        return [
            row for row in _images(program, target) if row[2][0] > limit[0] or row[2][1] > limit[1]
        ]

    if (found := oversized(types)) is None:
        finding = Finding("not-run", f"{target.name} was not checked", "warning")
        result = TargetResult(target.name, "not checked", "the shapes cannot be found")
        return Report([finding], targets=[result])
    findings = []
    fitting = (
        [*_largest_that_fit(subject, types, oversized)] if any(not w for *_, w in found) else []
    )
    for node, shape, image, is_weight in {tuple(row[1]): row for row in reversed(found)}.values():
        side = int(image[0] <= limit[0])
        what = f"{'a weight' if is_weight else 'a tensor'} of {list(shape)}"
        message = (
            f"{what} needs an image of {image[0]} x {image[1]}: "
            f"{image[side]} {('wide', 'high')[side]} against a limit of {limit[side]}"
        )
        why = f"{target.consequence} (by its formula, not run on a device)"
        advice = "\nor ".join([*([] if is_weight else fitting), target.remedy])
        findings.append(
            Finding("image-size", message, target.severity, origin_of(node), why, advice)
        )
    verdict = f"{len(found)} tensors do not fit" if found else "every tensor fits"
    summary = f"{verdict} {limit[0]} x {limit[1]}; without working fp16, {target.full_precision}"
    result = TargetResult(target.name, "by formula, not run on a device", summary)
    return Report(findings, targets=[result])


def _images(program: Program, target: OpenCl) -> Iterator[tuple[Node, Shape, Image, bool]]:
    """Each tensor's node, shape and image, and whether it is a weight."""
    for node in program.live_nodes():
        if not isinstance(type_of(node), TensorType):
            continue
        shape, is_weight = type_of(node).shape, constant_of(node) is not None
        user = next(iter(node.users), node) if is_weight else node
        family = family_of(user)
        if is_weight and family in _KERNEL_USERS and 2 <= len(shape) <= 4:
            yield user, shape, _weight_image(user, shape, target), True
        else:
            yield user, shape, target.tensor_image(shape), is_weight


def _weight_image(user: Node, shape: Shape, target: OpenCl) -> Image:
    outputs, inputs, height, width = (*shape, 1, 1)[:4]
    channels = type_of(user.all_input_nodes[0]).shape[1 - len(shape)]
    if inputs == 1 < channels and outputs % channels == 0:
        return target.depthwise_image(channels, outputs // channels, height, width)
    return target.kernel_image(outputs, inputs, height, width)


def _largest_that_fit(
    subject: Subject, types: Types, oversized: Callable[[Types], list | None]
) -> Iterator[str]:
    """For each axis that can shrink until every activation fits, how large it may be."""
    axes = [(i, d) for i, each in enumerate(types) for d, n in enumerate(each.shape) if n > 4]
    for index, dim in reversed(axes):
        size = types[index].shape[dim]
        equal = [(i, d) for i, d in axes if types[i].shape[d] == size]
        for group in dict.fromkeys((((index, dim),), tuple(equal))):
            if largest := _largest(types, group, size, oversized):
                names = " and ".join(f"axis {d} of {subject.names[i]}" for i, d in group)
                shape = list(with_sizes(types, dict.fromkeys(group, largest))[index].shape)
                if (index, dim) == group[-1]:
                    yield f"the largest size that fits along {names} is {largest}, as in {shape}"
                break


def _largest(
    types: Types, group: Sequence[Axis], size: int, oversized: Callable[[Types], list | None]
) -> int | None:
    def valid_below(start: int) -> tuple[int, bool] | None:
        """The nearest size that the model takes, and whether it fits."""
        for n in dict.fromkeys(
            start // stride * stride for stride in (1, 2, 8, 32, _NEAREST_VALID)
        ):
            found = oversized(with_sizes(types, dict.fromkeys(group, n))) if n else None
            if found is not None:
                return n, all(is_weight for *_, is_weight in found)
        return None

    if valid_below(size // 2) is None and valid_below(size - 1) is None:
        return None
    too_large = bisect_left(
        range(size), True, key=lambda n: (valid_below(n) or (0, True))[1] is False
    )
    best = valid_below(too_large - 1)
    return best[0] if best and best[1] else None
