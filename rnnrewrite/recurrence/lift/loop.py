"""Lifts a `While` that steps an LSTM, GRU or SimpleRNN cell through a sequence."""

from dataclasses import dataclass, replace
from functools import cache, partial

from rnnrewrite.graph import ops
from rnnrewrite.graph.expr import Expr, Leaf, op
from rnnrewrite.graph.extents import Extent, extent, value_as_extent
from rnnrewrite.graph.graph import Graph, Tensor
from rnnrewrite.graph.module import CALLS
from rnnrewrite.graph.trace import Value, is_invariant
from rnnrewrite.graph.transposes import unreversed
from rnnrewrite.graph.values import BOOL, FLOAT_TYPES, VARIANT, Node, attribute
from rnnrewrite.recurrence import Lifted, Lowering, NotLiftable, Recurrence, Result, Rewiring, Weights
from rnnrewrite.recurrence.lift.algebra import Carried, Columns, Polynomial
from rnnrewrite.recurrence.lift.cells import Reading, joined, read_cell
from rnnrewrite.recurrence.lift.stepping import Stepping
from rnnrewrite.recurrence.lift.symbolic import (
    Evaluator,
    Invariant,
    Masked,
    MaskItem,
    Symbol,
    Written,
    fill_value,
    settled,
)


@dataclass(frozen=True)
class _Emission:
    """Something that the loop hands out besides its states: h, with a filler at masked steps."""

    node: Node
    position: int
    filler: str
    """"state", "zeros", or "previous": the last output, and zeros before the first."""
    every_step: bool


def lift_loop(stepping: Stepping, layer: str) -> Lifted:
    loop = _Loop(stepping)
    reading = loop.read()
    emissions = loop.emissions(reading)
    recurrence = loop.recurrence(reading, layer, emissions)

    def rewire(lower: Lowering) -> Rewiring:
        result = lower(recurrence)
        outputs = dict(zip(reading.states, result.final))
        stacks: Rewiring = []
        for emission in emissions:
            value = _emitted(recurrence, result, emission)
            if emission.node is stepping.node:
                outputs[emission.position] = value
            else:
                stacks.append((emission.node, {0: value if emission.every_step else ops.expand(value, 0)}))
        return [*stacks, (stepping.node, outputs | loop.passed_on())]

    return Lifted(reading.cell, recurrence.dtype, recurrence.features, rewire)


def _emitted(recurrence: Recurrence, result: Result, emission: _Emission) -> Expr:
    """What the loop handed out, in the order in which it made its steps."""

    def in_order(sequence: Expr) -> Expr:
        return ops.reverse(sequence) if recurrence.backward else sequence

    value = in_order(result.outputs) if emission.every_step else result.final[0]
    already_zeros = emission.filler == "zeros" and emission.every_step and not recurrence.emits_state
    if emission.filler == "state" or already_zeros:
        return value
    shown = in_order(recurrence.valid)
    if emission.filler == "previous":
        shown = op("Greater", ops.running_count(shown), 0)
    if not emission.every_step:
        shown = ops.gather(shown, recurrence.steps - 1)
    return ops.select(ops.expand(shown, -1), value, 0)


class _Loop:
    def __init__(self, stepping: Stepping) -> None:
        self.stepping = stepping
        self.graph, self.node, self.body = stepping.graph, stepping.node, stepping.body
        self.starts = self.graph.inputs(self.node)
        self.types = list(self.node.attr["T"].list.type)
        arguments = [partial(self._argument, position) for position in range(len(self.starts))]
        self.evaluator = Evaluator(self.body, arguments, stepping.clocks)
        self.varying = [at for at in range(len(self.starts)) if not is_invariant(self.body, at)]
        self.update = cache(lambda position: self.evaluator(self.body.results[position]))
        self.mask: int | None = None

    def _argument(self, position: int) -> Symbol:
        if position in self.varying:
            return Polynomial.of(Carried(position))
        start, dtype = self.starts[position], self.types[position]
        fill = fill_value(Value(self.graph, start)) if dtype != VARIANT else None
        shape = self.graph.shape(start)
        if shape is None or None in shape:
            shape = self.body.shape(Tensor(self.body.function.signature.input_arg[position].name)) or shape
        return Invariant(Leaf(start, dtype), shape, fill, position)

    def read(self) -> Reading:
        if _has_effects(self.body):
            raise NotLiftable("its steps have side effects or are random")
        updates = {at: self.update(at) for at in self.varying if self.types[at] in FLOAT_TYPES}
        masks = {update.mask.position if isinstance(update, Masked) else None for update in updates.values()}
        if len(masks) != 1:
            raise NotLiftable("its states are not all masked alike")
        self.mask = masks.pop()
        values = {at: settled(u.chosen if isinstance(u, Masked) else u) for at, u in updates.items()}
        # Keras also carries the previous output, which no step computes with.
        fed_back = set().union(*(value.carried() for value in values.values()))
        states = {at: value for at, value in values.items() if at in fed_back}
        if self.mask is not None and any(updates[at] != self._held(at, states[at]) for at in states):
            raise NotLiftable("a masked step changes its state")
        widths = {
            self.graph.size(self.starts[at], 1) or self.body.size(self.body.results[at], 1) for at in states
        }
        if len(widths) != 1 or (units := widths.pop()) is None:
            raise NotLiftable("its states do not have one known width")
        return read_cell(states, units)

    def _held(self, position: int, value: Polynomial) -> Masked:
        """`value` at a valid step, and otherwise what the variable held."""
        assert self.mask is not None
        return Masked(MaskItem(self.mask), value, Polynomial.of(Carried(position)))

    def emissions(self, reading: Reading) -> list[_Emission]:
        graph, emissions = self.graph, []
        for at in self.varying:
            output = graph.output(self.node, at)
            if at in reading.states or not graph.is_used(output):
                continue
            if self.types[at] in FLOAT_TYPES:
                emissions.append(_Emission(self.node, at, self._filler(reading, self.update(at)), False))
                continue
            written = self.update(at) if self.types[at] == VARIANT else None
            if not isinstance(written, Written) or written.list != Polynomial.of(Carried(at)):
                raise NotLiftable("something reads its intermediate values")
            every_step = self.evaluator.is_clock(written.index)
            self._check_list(at, written, every_step, reading)
            filler = self._filler(reading, written.item)
            emissions += [_Emission(stack, 0, filler, every_step) for stack in _stackers(graph, output)]
        return emissions

    def _check_list(self, position: int, written: Written, every_step: bool, reading: Reading) -> None:
        reserve = self.graph.producer(self.starts[position], "TensorListReserve")
        length = None if reserve is None else value_as_extent(self.graph, self.graph.inputs(reserve)[1])
        keeps_last = isinstance(written.index, Invariant) and written.index.fill == 0 and length == 1
        if not (length == self._steps(reading) if every_step else keeps_last):
            raise NotLiftable("it collects its outputs in an unusual way")

    def _filler(self, reading: Reading, emitted: Symbol) -> str:
        h = reading.states[0]
        state = self.update(h)
        if not isinstance(state, Masked):
            if settled(emitted) == settled(state):
                return "state"
        elif isinstance(emitted, Masked) and (emitted.mask, emitted.chosen) == (state.mask, state.chosen):
            other = emitted.otherwise
            if isinstance(other, Invariant) and other.fill == 0:
                return "zeros"
            held = other.only_atom() if isinstance(other, Polynomial) else None
            if held == Carried(h):
                return "state"
            if (
                isinstance(held, Carried)
                and self.update(held.position) == emitted
                and self._is_zero(held.position)
            ):
                return "state" if self._is_zero(h) else "previous"
        raise NotLiftable("its output is not its hidden state")

    def _is_zero(self, position: int) -> bool:
        return fill_value(Value(self.graph, self.starts[position])) == 0

    def _sequence(self, position: int) -> Tensor:
        if position not in self.stepping.sequences:
            raise NotLiftable("it does not read its input from a tensor")
        return self.stepping.sequences[position].tensor

    def _steps(self, reading: Reading) -> Extent:
        return extent(self.graph, self._sequence(reading.sequence), 0)

    def passed_on(self) -> dict[int, Expr]:
        """The outputs that only repeat an input."""
        fixed = [at for at in range(len(self.starts)) if at not in self.varying]
        used = [at for at in fixed if self.graph.consumers(self.graph.output(self.node, at))]
        return {at: Leaf(self.starts[at], self.types[at]) for at in used}

    def recurrence(self, reading: Reading, layer: str, emissions: list[_Emission]) -> Recurrence:
        graph, dtype = self.graph, self.types[reading.states[0]]
        if self.stepping.limits() != {self._steps(reading)}:
            raise NotLiftable("the graph does not show that it runs once for each step of its input")
        sequence = self._sequence(reading.sequence)
        if reading.projected_outside:
            sequence, weights = _unhoisted(graph, sequence, reading, dtype)
        else:
            weights = reading.weights(dtype)
        forward_order = unreversed(graph, sequence, 0)
        backward = forward_order is not None
        return Recurrence(
            layer,
            reading.cell,
            weights,
            dtype,
            inputs=forward_order or Leaf(sequence, dtype),
            initial=tuple(Leaf(self.starts[at], dtype) for at in reading.states),
            mask=None if self.mask is None else self._mask(self._sequence(self.mask), backward),
            backward=backward,
            emits_state=any(emission.every_step and emission.filler != "zeros" for emission in emissions),
            features=graph.size(sequence, 2),
        )

    def _mask(self, tensor: Tensor, backward: bool) -> Expr:
        shape = self.graph.shape(tensor)
        if shape is None or shape[2:] not in ((), (1,)):
            raise NotLiftable("its mask is not known to have one flag per row and step")
        mask: Expr = Leaf(tensor, BOOL)
        if backward:
            mask = unreversed(self.graph, tensor, 0) or ops.reverse(mask)
        return ops.squeeze(mask, 2) if len(shape) == 3 else mask


def _has_effects(body: Graph) -> bool:
    for graph in body.module.reachable([body.name]):
        ordered = (graph.nodes[name].op for name in graph.function.control_ret.values())
        if any(name not in ("Identity", "NoOp", "ReadVariableOp", *CALLS) for name in ordered):
            return True
    return False


def _stackers(graph: Graph, tensor: Tensor) -> list[Node]:
    stackers = []
    for user in graph.consumers(tensor):
        if user.op == "Identity":
            stackers += _stackers(graph, graph.output(user))
        elif user.op == "TensorListStack":
            stackers.append(user)
        else:
            raise NotLiftable("something reads its list of outputs")
    if tensor in graph.exposed():
        raise NotLiftable("something reads its list of outputs")
    return stackers


def _unhoisted(graph: Graph, projected: Tensor, reading: Reading, dtype: int) -> tuple[Tensor, Weights]:
    """Finds the inputs and weights of a loop that reads reshape(reshape(x)·W + b), as ours do."""
    chain, tensor = [], projected
    for name in ("Reshape", "BiasAdd", "MatMul", "Reshape"):
        node = graph.producer(tensor, name)
        if node is None or attribute(node, "transpose_a") or attribute(node, "transpose_b"):
            raise NotLiftable("its input does not come from a product with a kernel")
        tensor, setting = graph.inputs(node)
        chain.append(setting)
    bias, kernel, width = chain[1], chain[2], reading.cell.width
    same_rows = all(extent(graph, projected, axis) == extent(graph, tensor, axis) for axis in (0, 1))
    columns = [gate.item.start for gate in reading.gates if gate.item]
    if not same_rows or len(graph.shape(tensor) or ()) != 3 or extent(graph, projected, 2) != width:
        raise NotLiftable("its input is rearranged after the product with the kernel")

    def by_gate(whole: Tensor) -> list[Columns]:
        source = Leaf(whole, dtype)
        return [Columns(source, width, start, start + reading.cell.units) for start in columns]

    weights = reading.weights(dtype, by_gate(kernel))
    return tensor, replace(weights, bias=weights.bias + joined(by_gate(bias), rank=1))
