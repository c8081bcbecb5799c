"""Makes a module of a lowered graph, and traces it: the one place where TorchScript is made."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Node

from patcher.errors import UsageError
from patcher.graph.evaluate import StandIns, run_nodes
from patcher.graph.ir import (
    Program,
    ancestors,
    constant_of,
    dense_constant,
    leaves,
    map_leaves,
    type_of,
)
from patcher.graph.marks import LANDMARKS, landmark
from patcher.graph.operators import named_arguments, per_axis
from patcher.graph.sizes import is_fixed
from patcher.graph.types import TensorType
from patcher.lowering.own_operators import (
    mark_batch_axis,
    marked,
    recurrent,
    recurrent_module,
    relabel,
    run_recurrent,
)
from patcher.net.faults import MISSING_REFERENCE, SPARE_COLUMNS, STRIDED_DEPTHWISE, is_faulty_width
from patcher.toolchain.false_fusions import would_be_fused_wrongly
from patcher.toolchain.narrowing import is_replaced, narrowed
from patcher.toolchain.size_reader import SizeReader
from patcher.torch_private import assert_in_graph, stock_trace

aten = torch.ops.aten

_RESIZE_MODES = {
    aten.upsample_nearest2d.vec: "nearest",
    aten.upsample_bilinear2d.vec: "bilinear",
    aten.upsample_bicubic2d.vec: "bicubic",
}


class Emitted(nn.Module):
    """Takes one tensor for each blob `in0..`, and returns one for each of `out0..`."""

    def __init__(
        self,
        program: Program,
        stand_ins: StandIns | None = None,
        narrow: Mapping[Node, Tensor] | None = None,
    ) -> None:
        """`narrow` has the calls that are to take other weights; see `narrowing.py`."""
        super().__init__()
        self._program, self._stand_ins, self._narrow = program, stand_ins or {}, narrow or {}
        self._claims: dict[Node, str] = program.graph.output_node().meta.get("asserted", {})
        self._nodes = ancestors(program.graph, [*program.inputs, *program.outputs, *self._claims])
        for node in self._nodes:
            if constant_of(node) is not None:
                is_needed = not is_replaced(node, self._narrow)
                self.register_buffer(node.name, dense_constant(node) if is_needed else None)
            elif node in self._narrow:
                self.register_buffer(node.name, self._narrow[node])
            elif node.target is recurrent:
                _, _, weights, *options = map_leaves(Node, constant_of, node.args)
                self.add_module(node.name, recurrent_module(weights, *options))
        self.eval()

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        fed = dict(zip(self._program.inputs, inputs, strict=True))
        sizes = SizeReader(self._program, fed)

        def compute(node: Node, args: Any, kwargs: Any) -> Any:
            if node in fed:
                return _as_blob(_checked(fed[node], node), type_of(node))
            if node.op == "get_attr":
                return getattr(self, node.name)
            if node.target is recurrent:
                return _all_in_use(node, run_recurrent(getattr(self, node.name), *args[:2]))
            if node in self._narrow:
                args = narrowed(node, args, getattr(self, node.name))
            if stand_in := self._stand_ins.get(node.target):
                return stand_in(*args, **kwargs)
            return _call(node, _with_slices_apart(node, args), kwargs, sizes)

        results: dict[Node, Any] = dict.fromkeys(self._program.outputs)
        for node, value in run_nodes(self._nodes, compute):
            sizes.note(node, value)
            if node in self._claims:
                _require_zeros(value, self._claims[node])
            if node in results:
                results[node] = value
        outputs = tuple(results[node] for node in self._program.outputs)
        return outputs if len(outputs) > 1 else outputs[0]


def assert_last_outputs(program: Program, claims: Sequence[str]) -> None:
    """Turns guards into assertions, for a module or a trace that has no loader to check them."""
    output, own = program.graph.output_node(), len(program.outputs) - len(claims)
    output.meta["asserted"] = dict(zip(program.outputs[own:], claims, strict=True))
    output.args = (program.outputs[:own],)


def _require_zeros(guard: Tensor, claim: str) -> None:
    """pnnx drops the assertion, and all that only it reads."""
    message = f"the export assumes that {claim}\nThese inputs break that."
    if torch.jit.is_tracing() or torch.compiler.is_exporting():
        assert_in_graph(guard.sum() == 0, message)
    elif guard.any():
        raise UsageError(message)


def pin_axis(placeholder: Node, dim: int) -> None:
    """Makes the trace fail on an input of another size along this axis."""
    placeholder.meta["pinned"] = *placeholder.meta.get("pinned", ()), dim


def avoid_faults_in_trace(program: Program) -> None:
    """No pass follows pnnx on a trace's way, so the trace itself does what `net/faults.py` does."""
    for node in program.graph.find_nodes(op="call_function", target=aten.conv2d.default):
        call, width = named_arguments(node.target, node.args, node.kwargs), type_of(node).shape[-1]
        channels, *window = type_of(call["weight"]).shape
        window += per_axis(call["stride"], 2) + per_axis(call["dilation"], 2)
        is_packed = call["groups"] == channels and channels % 8 == 0
        if STRIDED_DEPTHWISE.is_present and is_packed and window == [1, 3, 3, 2, 2, 1, 1]:
            node.meta["spare_columns"] = not is_fixed(width) or is_faulty_width(int(width))
    for node in (node for node in program.graph.nodes if node.target in _RESIZE_MODES):
        is_dynamic = not is_fixed(*type_of(node.all_input_nodes[0]).shape)
        node.meta["measures_a_copy"] = MISSING_REFERENCE.is_present and is_dynamic


def blob_inputs(program: Program, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The tensors as ncnn is to be fed them. pnnx takes each blob's dtype from the trace."""
    return tuple(map(torch.atleast_1d, program.cast_inputs(tensors)))


def trace_program(
    program: Program, example: Sequence[Tensor], narrow: Mapping[Node, Tensor] | None = None
) -> Any:
    with torch.no_grad(), quiet_torchscript():
        module = Emitted(program, narrow=narrow)
        return stock_trace(module, blob_inputs(program, example), check_trace=False)


@contextmanager
def quiet_torchscript() -> Iterator[None]:
    """TorchScript is deprecated, and the only thing that pnnx reads."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"`torch\.jit\.\w+` is (deprecated|not supported)")
        warnings.filterwarnings("ignore", category=torch.jit.TracerWarning)
        yield


def _all_in_use(node: Node, results: list[Tensor]) -> list[Tensor]:
    """pnnx drops a module's unused results, and takes the later ones for them."""
    used: list[Any] = [user.args[1] for user in node.users]
    for unused in set(range(max(used))).difference(used):
        results[max(used)] = results[max(used)] + results[unused][:, :1, :1].sign() * 0.0
    return results


def _checked(tensor: Tensor, placeholder: Node) -> Tensor:
    """pnnx drops both calls, as they change nothing. The second is for a size of 1."""
    if not (pinned := placeholder.meta.get("pinned")):
        return tensor
    shape = [size if dim in pinned else -1 for dim, size in enumerate(type_of(placeholder).shape)]
    return tensor.expand(shape).reshape(tensor.shape)


def _as_blob(tensor: Tensor, wanted: TensorType) -> Tensor:
    # Lets the trace take the user's own integer or bool tensor. pnnx drops the product.
    return tensor * 1.0 if wanted.dtype == torch.float32 else tensor


def _with_slices_apart(node: Node, args: Any) -> Any:
    """pnnx corrupts its heap if one call reads a slice twice. It drops the clones only later."""
    operands = [x for x in leaves(node.args) if isinstance(x, Node)]
    if not any(x.target is aten.slice.Tensor and operands.count(x) > 1 for x in set(operands)):
        return args
    return map_leaves(Tensor, Tensor.clone, args)


def _call(node: Node, args: Any, kwargs: Any, sizes: SizeReader) -> Any:
    """Sizes stay dynamic in a trace only through tensor methods, not through `torch.ops`."""
    op: Any = node.target
    if would_be_fused_wrongly(node):
        args = args[0].clone(), *args[1:]
    if node.meta.get("spare_columns"):
        call = named_arguments(op, args, kwargs)
        rows, columns = per_axis(call["padding"], 2)
        x = F.pad(args[0], (columns, columns + 2 * SPARE_COLUMNS, rows, rows))
        wide = F.conv2d(x, call["weight"], call["bias"], 2, 0, 1, call["groups"])
        return wide[..., : wide.shape[-1] - SPARE_COLUMNS]  # pnnx drops a negative end
    if op is aten.reshape.default:
        x, shape = args
        if sum(not is_fixed(size) for size in shape) == 1:
            return x.reshape([size if is_fixed(size) else -1 for size in shape])
        x, shape = sizes.read(node, x, shape)
        return x.reshape(shape)
    if op is aten.slice.Tensor and not is_fixed(*args[2:]):
        x, bounds = sizes.read(node, args[0], args[2:])
        # pnnx hangs if it merges this with a slice beside it. It drops the clones only later.
        return x.clone()[(slice(None),) * args[1] + (slice(*bounds),)].clone()
    if op in _RESIZE_MODES:
        x, size, *aligned, scales = args
        if node.meta.get("measures_a_copy"):
            _, size = sizes.read(node, x.relu(), size or [])  # which becomes a second input
        else:
            x, size = sizes.read(node, x, size or [])
        return F.interpolate(x, size or None, scales, _RESIZE_MODES[op], *aligned)
    if op is aten.scaled_dot_product_attention.default:
        width = type_of(node.all_input_nodes[0]).shape[-1]
        if kwargs.get("scale") is None and is_fixed(width):  # net passes know no shapes
            kwargs = {**kwargs, "scale": int(width) ** -0.5}
        return op(*args, **kwargs)
    if op is aten.grid_sampler.default:
        # pnnx makes this the form of GridSample that is safe off x86; see `net/faults.py`.
        x, grid, *options = args
        axes = range(1, grid.ndim - 1)
        planes = grid.permute(0, grid.ndim - 1, *axes).clone()
        return op(x, planes.permute(0, *(axis + 1 for axis in axes), 1), *options)
    if op is landmark:
        return args[0].clamp(-LANDMARKS[args[1]], LANDMARKS[args[1]])
    if op is relabel:
        return args[0].to(args[1])
    if op is aten.expand.default and not is_fixed(*args[1]):
        x, shape = sizes.read(node, *args)
        return x.expand(shape)
    if op is mark_batch_axis:
        return marked(args[0])
    return op(*args, **kwargs)
