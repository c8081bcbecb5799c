"""Gives a graph that is right by itself the shortcuts with which it stays right."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from patcher.bundle.bundle import Graph
from patcher.errors import ExportError
from patcher.net.kinds import Shapes
from patcher.net.shortcuts import shortcuts_in
from patcher.net.survey import shapes_in
from patcher.runtime.manifest import Ports
from patcher.verify.proof import Workspace
from patcher.verify.test_set import TestSet, Verdict


def with_shortcuts(
    graph: Graph,
    landmarks: dict[str, str],
    tests: TestSet,
    workspace: Workspace,
    verdict_on: Callable[[Ports, TestSet], Verdict],
) -> Ports:
    def shapes() -> Shapes:
        files = graph.alone(workspace.folder)
        return shapes_in(workspace.here.survey(files, tests.trials[0].arrays))

    found = shortcuts_in(graph.net, landmarks, shapes)
    # An expert whose shapes are fixed takes only all the rows.
    for some in filter(None, (found, [x for x in found if x.kind != "experts"])):
        with suppress(ExportError):
            if not verdict_on(ports := replace(graph.ports, shortcuts=some), tests).failures:
                return ports
    return graph.ports
