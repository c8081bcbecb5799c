"""Every private torch API that this package uses, so that a torch upgrade touches one file."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import count
from typing import Any
from unittest import mock

import sympy
import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._export.utils import _compiling_state_context
from torch._guards import Source
from torch._library.custom_ops import OPDEFS
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.jit._serialization import load as load_trace
from torch.jit._trace import trace as stock_trace
from torch.jit._trace import trace_module as stock_trace_module
from torch.utils import _python_dispatch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as without_modes
from torch.utils._sympy import functions as size_functions
from torch.utils._sympy import printers
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.reference import PythonReferenceAnalysis
from torch.utils._sympy.value_ranges import ValueRanges

# From torch 2.16 on, `torch.jit` no longer has public names for tracing and loading.
__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "OpOverload",
    "PythonPrinter",
    "enable_python_dispatcher",
    "load_trace",
    "pytree",
    "size_functions",
    "stock_trace",
    "stock_trace_module",
    "without_modes",
]

without_function_modes = torch._C.DisableTorchFunction

_CPU = torch.device("cpu")
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would import it, which takes over a second


@contextmanager
def whole_operators() -> Iterator[None]:
    """Lets a dispatch mode see `linear` or `layer_norm` whole.

    Autograd is the layer that splits composite operators, so it is switched off.
    """
    with torch.no_grad(), torch._C._AutoDispatchBelowADInplaceOrView():
        yield


@contextmanager
def modes_restored() -> Iterator[None]:
    """An interrupt can land between entering a mode and the `try` that would leave it."""
    state = torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()
    flags = {k: x for k, x in vars(_python_dispatch).items() if k.startswith("_is_in_")}
    with torch._C._PreserveDispatchKeyGuard(), torch.set_grad_enabled(torch.is_grad_enabled()):
        try:
            yield
        finally:
            while torch._C._len_torch_dispatch_stack() > state[0]:
                _python_dispatch._pop_mode()
            vars(_python_dispatch).update(flags)
            while torch._C._len_torch_function_stack() > state[1]:
                torch._C._pop_torch_function_stack()


def assert_in_graph(holds: torch.Tensor, message: str) -> None:
    """A trace keeps a call that gives nothing only if it prints or raises."""
    if not (state := torch._C._get_tracing_state()):
        return torch._assert_async(holds, message)
    if torch.onnx.is_in_onnx_export():
        return None
    graph = state.graph()
    check = torch._C.parse_ir("""
        graph(%holds : Tensor, %message : str):
          %kind : str = prim::Constant[value="builtins.ValueError"]()
          %is_true : bool = aten::Bool(%holds)
          prim::If(%is_true)
            block0():
              -> ()
            block1():
              prim::RaiseException(%message, %kind)
              -> ()
          return (%holds)
    """)
    graph.insertGraph(check, [torch._C._get_value_trace(holds), graph.insertConstant(message)])  # type: ignore[attr-defined]


def announce_export() -> AbstractContextManager[None]:
    """Makes `torch.compiler.is_exporting()` true: libraries then avoid branching on values."""
    return _compiling_state_context()


def deny_export() -> AbstractContextManager[Any]:
    """Undoes that for a while, wherever this release of torch keeps it."""
    flags = dict.fromkeys(("_is_compiling_flag", "_is_exporting_flag", "_SESSIONS_ACTIVE"), False)
    return mock.patch.multiple(torch.compiler, create=True, **flags)  # type: ignore[call-overload]


def fakes_listed_as_tensors() -> AbstractContextManager[Any]:
    """A fake tensor has a `tolist` of its own, which no function mode sees."""
    return mock.patch.object(FakeTensor, "tolist", torch.Tensor.tolist)


@contextmanager
def quiet_fake_errors() -> Iterator[None]:
    """A fake tensor logs the traceback of each error that it raises."""
    logger = logging.getLogger(FakeTensor.__module__)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def hint_of(size: Any) -> Any:
    """The value that a symbolic number has in the example."""
    return size.node.hint


def symbolic_expression(size: Any) -> sympy.Basic:
    return size.node.expr


def expression_as_made(size: Any) -> sympy.Basic:
    """Before anything that has since been learnt, such as that two sizes are equal."""
    return size.node._expr


def compute_sizes(expression: sympy.Basic, values: dict[sympy.Symbol, Any]) -> Any:
    """On plain or symbolic numbers, with no question that would fix one."""
    return sympy_interp(PythonReferenceAnalysis, values, expression)


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def parse_schema(text: str) -> torch.FunctionSchema:
    return torch._C.parse_schema(text)


def keep_call_stacks(module: torch.nn.Module) -> None:
    """TorchScript keeps the first inlining that it makes, and an unoptimised one has no paths."""
    if isinstance(forward := getattr(module, "forward", None), torch.ScriptMethod):
        getattr(forward, "inlined_graph")  # noqa: B009
    else:
        for child in module.children():
            keep_call_stacks(child)


def inlined_graph(script: Any) -> Any:
    """With optimisation off, one pass of inlining goes only one call deep."""
    graph, before = script.inlined_graph, None
    while calls := graph.findAllNodes("prim::CallMethod") + graph.findAllNodes(
        "prim::CallFunction"
    ):
        if before == (before := [str(call) for call in calls]):
            break
        torch._C._jit_pass_inline(graph)
    return graph


def storage_key(tensor: torch.Tensor) -> int:
    """Equal for tensors that share memory, fake ones included."""
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else id(tensor)


def is_plain_fake(x: Any) -> bool:
    """Whether `x` is a fake tensor that its dtype, fixed shape, strides and offset describe."""
    return (
        isinstance(x, FakeTensor)
        and x.constant is None
        and x.layout == torch.strided
        and not (x._has_symbolic_sizes_strides or x.is_conj() or x.is_neg() or x.is_quantized)
    )


def fake_with_layout(
    like: Any, shares_memory: bool, dtype: torch.dtype, shape: Any, strides: Any, offset: int
) -> torch.Tensor:
    """A fake tensor in the mode of `like`, made without the cost of that mode's dispatch."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        meta = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        if shares_memory:
            meta.set_(like.untyped_storage(), offset, shape, strides)
        return FakeTensor(like.fake_mode, meta, _CPU)


def fake_view(x: Any, shape: Any, strides: Any) -> torch.Tensor:
    """`as_strided` without its checks, each of which is a question for sympy."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        with in_kernel_invocation_manager(x.fake_mode):
            meta = torch.as_strided(x, shape, strides)
        return FakeTensor(x.fake_mode, meta, _CPU)


def decompositions(op: OpOverload) -> Iterator[Callable[..., Any]]:
    """PyTorch's own ways to write `op` with other operators, best first."""
    if _COMPOSITE in op.py_kernels:
        yield op.py_kernels[_COMPOSITE]
    elif op.has_kernel_for_dispatch_key(_COMPOSITE):
        yield lambda *args, **kwargs: op._op_dk(_COMPOSITE, *args, **kwargs)
    if op in decomposition_table:
        yield decomposition_table[op]
    if hasattr(op, "impl_aten"):
        yield op.impl_aten  # the decompositions end in `prims`, and this leads back to ATen
    if definition := OPDEFS.get(op._schema.name):
        yield definition._init_fn  # the Python body of a `torch.library.custom_op`


class SymbolicSizes:
    """Fake tensors whose sizes may be symbols, and word of each assumption made about them."""

    def __init__(self, on_guard: Callable[[sympy.Basic], None]) -> None:
        class Guards(list[Any]):
            def append(self, guard: Any) -> None:
                on_guard(guard.expr)
                super().append(guard)

        self._env = ShapeEnv(duck_shape=False, allow_dynamic_output_shape_ops=False)
        self._env.guards = Guards()
        self._numbers = count()
        self.fake_mode = FakeTensorMode(shape_env=self._env, allow_non_fake_inputs=True)

    def fake(self, shape: Any, dtype: torch.dtype) -> torch.Tensor:
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            return FakeTensor(self.fake_mode, torch.empty(shape, dtype=dtype, device="meta"), _CPU)

    def new_size(self, example: int) -> torch.SymInt:
        from torch._dynamo.source import ConstantSource

        source: Source = ConstantSource(f"size{next(self._numbers)}")
        symbol = self._env.create_symbol(example, source, DimDynamic.DYNAMIC)
        return self._env.create_symintnode(symbol, hint=example)  # type: ignore[return-value]

    def new_count(self, example: int) -> torch.SymInt:
        """Operators take it for at least 2. A comparison with 0 or 1 still stays a question."""
        from torch._dynamo.source import ConstantSource

        source: Source = ConstantSource(f"size{next(self._numbers)}")
        symbol = self._env.create_symbol(example, source, DimDynamic.DYNAMIC, positive=None)
        self._env.var_to_range[symbol] = ValueRanges(2, int_oo)
        return self._env.create_symintnode(symbol, hint=example)  # type: ignore[return-value]

    def new_number(self, example: int) -> torch.SymInt:
        """Any integer, of which nothing is taken for granted."""
        from torch._dynamo.source import ConstantSource

        source: Source = ConstantSource(f"size{next(self._numbers)}")
        symbol = self._env.create_unspecified_symbol(example, source, DimDynamic.DYNAMIC)
        return self._env.create_symintnode(symbol, hint=example)  # type: ignore[return-value]

    def size_of(self, expression: sympy.Basic, example: int) -> Any:
        return self._env.create_symintnode(expression, hint=example)

    def current(self, expression: sympy.Basic) -> sympy.Basic:
        """`expression` with what has since been learnt, such as that two sizes are equal."""
        return self._env.replace(expression)

    def equate(self, a: sympy.Symbol, b: sympy.Symbol) -> None:
        """A comparison would not do: PyTorch learns nothing from one whose answer it can derive."""
        a, b = self.current(a), self.current(b)
        if a != b and b.is_Symbol:
            self._env._set_replacement(b, a, "equal in every trial")


class PythonPrinter(printers.PythonPrinter):
    """Writes a formula of sizes so that it can be evaluated without torch."""

    def _print_ToFloat(self, expr: sympy.Expr) -> str:
        return f"float({self._print(expr.args[0])})"

    def _print_TruncToFloat(self, expr: sympy.Expr) -> str:
        return f"math.trunc({self._print(expr.args[0])})"

    def _print_Not(self, expr: sympy.Expr) -> str:
        return f"(not ({self._print(expr.args[0])}))"

    def _helper_sqrt(self, expr: sympy.Expr) -> str:
        return f"math.sqrt({self._print(expr)})"
