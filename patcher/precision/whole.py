"""Chooses the graphs' precision for the error at the end of a schedule, where they add up."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from patcher.bundle.bundle import Bundle, Graph
from patcher.devices.device import Device
from patcher.interface.preparing import Prepared
from patcher.net.kinds import is_product
from patcher.net.precision import Precision, Reason
from patcher.net.survey import shapes_in
from patcher.precision.choosing import Choice, choose_precision, failing_trial, prediction
from patcher.precision.search import all_in_fp32
from patcher.precision.simulation import simulate_fp16
from patcher.precision.summary import is_costly
from patcher.report.progress import step
from patcher.sources.spec import Tolerances
from patcher.verify.proof import Workspace
from patcher.verify.requirements import Matches
from patcher.verify.test_set import TestSet

# Of the tolerance. A loop magnifies rounding more on some inputs than on others.
_MARGIN = 0.6
_MOST_EXCESS = 16
_ADDS_UP = Reason("the error at the end of the pipeline is too large without it", is_measured=True)


def precise_to_the_end(
    choices: Sequence[Choice],
    parts: Sequence[Prepared],
    link: Callable[[Sequence[Graph]], Bundle],
    sets: Sequence[TestSet],
    devices: Sequence[Device],
    tolerances: Tolerances,
    workspace: Workspace,
) -> list[Choice]:
    """If nothing passes, the proof reports the last try."""

    def excess(choices: Sequence[Choice]) -> tuple[float, float]:
        """By what factor the error is too large, or 0, and the predicted error."""
        step("Predicting the error in fp16 at the end of the pipeline")
        graphs, folder = [choice.graph for choice in choices], workspace.folder
        simulated = link([_simulated(graph).written(folder) for graph in graphs]).write(folder)
        wanted = [prediction(tests, tolerances, workspace.here) for tests in sets]
        pairs = [(simulated, replace(x, tolerance=x.tolerance * _MARGIN)) for x in wanted]
        files, errors = link(graphs).write(folder), []
        pairs += [(files, Matches.on(device, x, tolerances)) for device in devices for x in sets]
        for tried, asked in pairs:
            failing, error = failing_trial(tried, asked, workspace)
            errors.append(error)
            if failing:
                return min(max(error / asked.tolerance, 1.5), _MOST_EXCESS), max(errors)
        return 0, max(errors[: len(sets)])

    def tighter(factor: float) -> Iterator[list[Choice]]:
        yield [
            _within(x, part, x.predicted_error / factor)
            for x, part in zip(choices, parts, strict=True)
        ]
        # Errors grow on their way, and they tip counts, so the last network's matter least.
        last = max((n for n, x in enumerate(choices) if x.predicted_error), default=0)
        if any(x.predicted_error for x in choices[:last]):
            yield [x if n == last else _in_fp32(x, _ADDS_UP) for n, x in enumerate(choices)]
        for rounds_weights in (True, False) if tolerances.fp16 else (False,):
            yield [_in_fp32(x, replace(_ADDS_UP, rounds_weights=rounds_weights)) for x in choices]

    def _within(choice: Choice, part: Prepared, error: float) -> Choice:
        if not error:
            return choice
        old = choice.graph
        for_gpu = old.precision.is_for_gpu
        new = choose_precision(old.net, old.ports, part, [], tolerances, workspace, for_gpu, error)
        return replace(choice, graph=new.graph)

    def _in_fp32(choice: Choice, why: Reason) -> Choice:
        graph = choice.graph
        exact = replace(graph, precision=all_in_fp32(graph.net, graph.precision, why))
        return replace(choice, graph=exact.written(workspace.folder))

    best, (factor, error) = [*choices], excess(choices)
    for best in tighter(factor) if factor else ():
        if not (found := excess(best))[0]:
            break
    error = found[1] if factor else error
    needs_shapes = any(is_costly(choice.graph) for choice in best)  # to tell the share in fp16
    for place, (choice, part) in enumerate(zip(best, parts, strict=True)):
        if needs_shapes and not choice.shapes and any(map(is_product, choice.graph.net)):
            files, example = choice.graph.alone(workspace.folder), part.tests.trials[0].arrays
            best[place] = replace(choice, shapes=shapes_in(workspace.here.survey(files, example)))
    return [replace(choice, predicted_error=error) for choice in best]


def _simulated(graph: Graph) -> Graph:
    return Graph(
        simulate_fp16(graph.precision.applied_to(graph.net)), Precision(False), graph.ports
    )
