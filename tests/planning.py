"""Plans a pipeline without pnnx, so that its schedule can be looked at and run in PyTorch."""

from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_leaves

from patcher.pipeline.frame import framed
from patcher.runtime.schedule import Call, Either, Host, Repeat
from patcher.sources.options import Options
from patcher.sources.source import Source
from patcher.tasks.pipeline.plan import Pipelines


@dataclass
class Planned:
    function: object
    plan: Pipelines

    @property
    def weights(self):
        """Of the graphs that are not glue, by name."""
        graphs = self.plan._found.partition.graphs
        return {name: x.block.weights for name, x in graphs.items() if x.block.weights}

    @property
    def graphs(self):
        return len(self.plan._found.partition.graphs)

    @property
    def paths(self):
        """Each as the names of its networks, with brackets around a loop's."""
        (steps,) = (method.steps for method in self.plan._found.methods.values())
        paths = steps[0].paths if isinstance(steps[0], Either) else [steps]
        return [" ".join(_words(path)) for path in paths]

    def __call__(self, *inputs):
        return self.plan.as_module()(*inputs)

    def assert_matches(self, *inputs):
        with torch.no_grad():
            wanted = tree_leaves(self.function(*inputs))
        torch.testing.assert_close(tree_leaves(self(*inputs)), wanted, atol=1e-4, rtol=1e-4)


def _words(steps):
    for step in steps:
        if isinstance(step, Repeat):
            times = f"{step.times}x " if isinstance(step.times, int) else ""
            yield f"[{times}{' '.join(_words(step.steps))}]"
        elif isinstance(step, Call) and not step.graph.startswith("glue"):
            yield step.graph
        else:
            assert isinstance(step, Call | Host)


def planned(function, inputs, inputs2=None, **given):
    options, source = (
        Options.of(task="pipeline", **given),
        Source(function, "", None, inputs, inputs2),
    )
    subject = Pipelines.subject_of(source, options, None, None)
    with framed(subject, options) as (_, workspace):
        return Planned(function, Pipelines(subject, options, workspace.folder))
