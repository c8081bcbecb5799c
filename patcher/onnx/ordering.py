"""Orders a graph's steps as a program would have run them.

Optimisers sort a file breadth first, which weaves its branches together. Weights that are used many
times are then hard to keep in one graph, and many more tensors are alive at once.
"""

from patcher.onnx.steps import Plan, Step


def in_program_order(plan: Plan) -> list[Step]:
    """First what needs no weights, such as masks. Then each branch in turn, the longest first."""
    makers = {value: step for step in plan.steps for value in step.outputs}
    sources = {x: [makers[value] for value in x.needs() if value in makers] for x in plan.steps}
    depths = dict[Step, int]()  # in layers with weights
    for step in plan.steps:
        has_weights = any(plan.constants[x].ndim > 1 for x in step.needs() if x in plan.constants)
        depths[step] = max((depths[x] for x in sources[step]), default=0) + has_weights

    ordered = dict.fromkeys(step for step in plan.steps if not depths[step])
    pending = [makers[value] for value in reversed(plan.outputs) if value in makers]
    while pending:
        if missing := [x for x in sources[pending[-1]] if x not in ordered]:
            pending.append(max(missing, key=depths.__getitem__))
        else:
            ordered[pending.pop()] = None
    return [*ordered]
