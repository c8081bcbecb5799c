"""Replays a `torch.export` program, with the module and line that it stored for each node."""

import re
from typing import Any

from torch.fx import GraphModule, Interpreter, Node

from patcher.capture.origins import Locator, best_line
from patcher.report.findings import Origin

_FRAME = re.compile(r'File "(.+)", line (\d+)')


def replay_exported(module: GraphModule, locator: Locator, *args: Any, **kwargs: Any) -> Any:
    result = _Replay(module, locator).run(*args, *kwargs.values())
    locator.replaying = None
    return result


class _Replay(Interpreter):
    def __init__(self, module: GraphModule, locator: Locator) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._locator = locator

    def run_node(self, node: Node) -> Any:
        frames = _FRAME.findall(node.meta.get("stack_trace") or "")
        file, line = best_line([(file, int(line)) for file, line in reversed(frames)])
        path, kind = [("", ""), *node.meta.get("nn_module_stack", {}).values()][-1]
        self._locator.replaying = Origin(path, str(kind).rpartition(".")[2], file, line)
        return super().run_node(node)
