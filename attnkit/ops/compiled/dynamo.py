"""Attention as Dynamo sees it. Only this file uses Dynamo's private interfaces.

Dynamo cannot trace the walk that finds what hooks capture. It is told instead that the walk's result is an attribute,
which its guards and its graph's inputs then read afresh at each call.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch._dynamo.comptime import ComptimeContext, comptime
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, GlobalSource
from torch._dynamo.variables import (
    ConstantVariable,
    ListVariable,
    NestedUserFunctionVariable,
    NewGlobalVariable,
    PythonModuleVariable,
    SymNodeVariable,
    TupleVariable,
    UserMethodVariable,
    VariableTracker,
)
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch._dynamo.variables.higher_order_ops import discard_graph_changes, speculate_subgraph
from torch._higher_order_ops.flex_attention import flex_attention
from torch.overrides import TorchFunctionMode

from attnkit.ops.by_pairs import Wishes, operands_of
from attnkit.ops.call.arrangement import arrange, repacked
from attnkit.ops.call.inputs import as_inputs
from attnkit.ops.captures.fingerprint import Walk
from attnkit.ops.captures.usage import Usage, usage_of
from attnkit.ops.compiled.by_value import call_encoded
from attnkit.ops.compiled.recording import attend, attend_by_pairs
from attnkit.ops.compiled.subgraphs import inputs_of_subgraph, named_inputs, split

T = TypeVar("T")

torch.compiler.allow_in_graph(attend)
torch.compiler.allow_in_graph(attend_by_pairs)
torch.compiler.allow_in_graph(call_encoded)


def _frame(context: ComptimeContext) -> Any:
    return context._i_will_not_complain_if_bc_breaks_InstructionTranslator()


def _value(frame: Any, name: str) -> Any:
    """The real object that a variable of the frame stands for."""
    variable = frame.symbolic_locals[name].realize()
    return frame.output.get_submodule(variable.module_key) if hasattr(variable, "module_key") else variable.value


def at_compile_time(function: Callable[[Any], T], subject: Any) -> T:
    """`function(subject)`, a constant. Dynamo neither traces it nor guards what it reads."""
    results: Any = None
    if torch.compiler.is_dynamo_compiling():
        comptime(_evaluate)
    return function(subject) if results is None else results[0]


def _evaluate(context: ComptimeContext) -> None:
    frame = _frame(context)
    result = frame.symbolic_locals["function"].realize().as_python_constant()(_value(frame, "subject"))
    frame.symbolic_locals["results"] = ConstantVariable.create((result,))


def built(kind: Callable[..., T], *arguments: Any, **named: Any) -> T:
    """`kind(*arguments, **named)`, a module that is made once for a graph, which guards all that it was made from."""
    given: Any = kind, arguments, tuple(named.items())
    result: Any = None
    comptime(_build)
    return given[0](*arguments, **named) if result is None else result


def _build(context: ComptimeContext) -> None:
    frame = _frame(context)

    def real(variable: Any) -> Any:
        variable = variable.realize()
        if isinstance(variable, ConstantVariable | SymNodeVariable):
            return variable.value if isinstance(variable, ConstantVariable) else variable.evaluate_expr()
        if isinstance(variable, ListVariable | TupleVariable):
            return variable.python_type()(map(real, variable.items))
        if isinstance(variable, NestedUserFunctionVariable) and not variable.kwdefaults:
            held = map(frame.output.side_effects.load_cell, getattr(variable.closure, "items", ()))
            defaults = real(variable.defaults) if variable.defaults else None
            cells = [types.CellType(real(each)) for each in held]
            return types.FunctionType(variable.get_code(), variable.f_globals, None, defaults, tuple(cells))
        if isinstance(variable, UserMethodVariable):
            return types.MethodType(variable.fn, real(variable.obj))
        value = getattr(variable, "value", getattr(variable, "fn", None))
        if variable.source is None or value is None:
            context.graph_break(
                "attnkit: a hook is, or captures, a tensor or an object of the compiled function's own. "
                "Pass a tensor in `inputs`, and make an object outside."
            )
        install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))
        return value

    kind, arguments, named = real(frame.symbolic_locals["given"])
    module = kind(*arguments, **dict(named))
    source = GlobalSource(frame.output.install_global_by_id("attnkit", module))
    frame.symbolic_locals["result"] = VariableTracker.build(frame, module, source)


def under_mode(mode: TorchFunctionMode, function: Callable[..., T], args: Any, kwargs: Any) -> T:
    """Call a function with a mode on. In a subgraph, Dynamo would refuse `with mode` as a side effect."""
    pushed = False
    comptime(_push_mode)
    if not pushed:
        with mode:
            return function(*args, **kwargs)
    result = function(*args, **kwargs)
    comptime(_pop_mode)
    return result


def _push_mode(context: ComptimeContext) -> None:
    frame = _frame(context)
    if frame.output.current_tracer.parent is not None:
        frame.symbolic_torch_function_state.push_torch_function_mode(frame.symbolic_locals["mode"])
        frame.symbolic_locals["pushed"] = ConstantVariable.create(True)


def _pop_mode(context: ComptimeContext) -> None:
    _frame(context).symbolic_torch_function_state.pop_torch_function_mode()


def traced_hook(function: Any, role: str, query: torch.Tensor) -> tuple[str, dict[str, Any]] | None:
    """The name and the inputs of a `SubgraphHook` for a score or a mask. None after a graph break."""
    name: Any = None
    inputs: Any = None
    comptime(_speculate)
    return None if name is None else (name, named_inputs(role, inputs))


def _speculate(context: ComptimeContext) -> None:
    """Set `name` and `inputs` in the frame that is being compiled."""
    frame = _frame(context)
    function, role, query = (frame.symbolic_locals[each].realize() for each in ("function", "role", "query"))

    def scalar(**options: Any) -> Any:
        given = {key: ConstantVariable.create(value) for key, value in options.items()}
        empty = query.call_method(frame, "new_empty", [ConstantVariable.create(())], given)
        return empty.call_method(frame, "clone", [], {})  # a leaf could not take `+=`

    with discard_graph_changes(frame):
        arguments = [scalar(dtype=torch.int64) for _ in range(4)]
        if role.as_python_constant() == "score":
            wide = torch.float64 if query.dtype is torch.float64 else torch.float32
            arguments.insert(0, scalar(dtype=wide, requires_grad=torch.is_grad_enabled()))
    with _AnyIndex():
        _, graph, captured = speculate_subgraph(
            frame, function, arguments, {}, "a hook", source_target=flex_attention, set_subgraph_inputs="flatten_manual"
        )
    if any(node.op in ("get_attr", "call_module") for node in graph.nodes):
        context.graph_break("attnkit: a hook calls a torch.autograd.Function or another operator with a subgraph.")
    name = split(graph, len(arguments))
    inputs = frame.output.create_proxy("call_function", inputs_of_subgraph, (name, *captured), {})
    frame.symbolic_locals.update(name=ConstantVariable.create(name), inputs=wrap_fx_proxy(frame, inputs))


class _AnyIndex(TorchFunctionMode):
    """Gives `x[i]` its shape without the value of `i`, which torch reads from a tensor of no dimensions."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.__getitem__:
            keys = args[1] if isinstance(args[1], tuple) else (args[1],)
            args = args[0], tuple(0 if isinstance(key, torch.Tensor) and not key.ndim else key for key in keys)
        return function(*args, **(kwargs or {}))


def compiled_call(
    attention: Any, tensors: tuple[Any, Any, Any], inputs: Any, scale: Any, lse: bool, options: tuple[Any, ...]
) -> Any:
    """Put one call of a module into the graph. `options` are the arguments of `arrange`."""
    observed: Any = None
    comptime(_observe)
    q, k, v, arrangement = arrange(tensors, *options)
    given = [q, k, v], dict(as_inputs(inputs)), scale, bool(lse), attention.training, *arrangement
    results = attend(observed[0], observed[1:], *given)
    if arrangement.queries == "packed":
        results = [repacked(each) for each in results]
    return (results[0], results[1]) if lse else results[0]


def compiled_call_by_pairs(
    attention: Any, tensors: tuple[Any, Any, Any], inputs: Any, scale: Any, wishes: Wishes, options: tuple[Any, ...]
) -> Any:
    """The same, for a call that may be more than the usual kernels compute."""
    observed: Any = None
    comptime(_observe)
    operands = operands_of(*tensors, inputs, scale, options)
    given = [*operands[:5]], [*wishes], attention.training, *operands.arrangement
    results: Any = attend_by_pairs(observed[0], observed[1:], *given)
    if wishes.statistics:
        names, first = at_compile_time(_statistic_names, attention), wishes.output + wishes.lse
        results = [*results[:first], dict(zip(names, results[first:], strict=True))]
    return results[0] if len(results) == 1 else tuple(results)


def _statistic_names(attention: Any) -> tuple[str, ...]:
    return tuple(each.name for each in attention.blueprint.statistics)


def _observe(context: ComptimeContext) -> None:
    """Set `observed` in the frame that is being compiled."""
    frame = _frame(context)
    variable, attention = frame.symbolic_locals["attention"].realize(), _value(frame, "attention")
    reads = _Reads()
    reads.whole.update(map(id, (attention._modules, *(each._modules for each in attention.children()))))
    attention._current_hooks().snapshot(reads)
    # Dynamo applies assignments after the graph has run, so the walk cannot see them. A graph break applies them now.
    effects = frame.output.side_effects
    for owner, changed in effects.id_to_variable.items():
        if effects.is_modified(changed):
            names = effects.store_attr_mutations.get(changed, {})
            if reads.depends_on(owner, names, isinstance(changed, (NewGlobalVariable, PythonModuleVariable))):
                context.graph_break(
                    f"attnkit: the compiled function changes {', '.join(names) or 'a container'}, which the "
                    "attention's functions capture. Pass the value in `inputs`, or change it outside."
                )
    source = AttrSource(variable.source, "_observed")
    frame.symbolic_locals["observed"] = VariableTracker.build(frame, attention._observed, source)


class _Reads(Walk):
    """A walk that notes where it looks."""

    def __init__(self) -> None:
        super().__init__()
        self.whole: set[int] = set()
        self._attributes_read: set[tuple[int, str]] = set()
        self._globals: set[str] = set()

    def depends_on(self, owner: int, names: Mapping[str, Any], is_global: bool) -> bool:
        """Whether it would see a change to these attributes of the object with this id, or to its contents."""
        return owner in self.whole or any(
            (owner, name) in self._attributes_read or (is_global and name in self._globals) for name in names
        )

    def visit(self, value: Any, usage: Usage = None) -> None:
        if isinstance(value, types.FunctionType):
            self.whole.update(map(id, (value.__globals__, *(value.__closure__ or ()))))
            self._globals.update(name for name, _ in usage_of(value.__code__).globals)
        if usage is None or isinstance(value, list | dict | set):
            self.whole.add(id(value))
        self._attributes_read.update((id(value), name) for name in usage or ())
        super().visit(value, usage)

    def attribute(self, owner: Any, name: str, usage: Usage = None) -> None:
        self._attributes_read.add((id(owner), name))
        if isinstance(owner, torch.nn.Module):
            stores = (owner._parameters, owner._buffers, owner._modules)
            self.whole.update(id(store) for store in stores if name in store)
        super().attribute(owner, name, usage)
