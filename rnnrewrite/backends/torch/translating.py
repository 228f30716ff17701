"""Walks the calls of a restated Keras model, and draws up the PyTorch module that makes the same."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rnnrewrite.backends.torch.coverage import losses_of
from rnnrewrite.backends.torch.layers import LAYERS
from rnnrewrite.backends.torch.operations import OPERATIONS, as_mask
from rnnrewrite.backends.torch.program import Program
from rnnrewrite.backends.torch.site import CallSite
from rnnrewrite.backends.torch.values import Expression, Kind, Uncovered, literal
from rnnrewrite.errors import RefusedError
from rnnrewrite.keras import catalog, writers
from rnnrewrite.keras.masks import Computed, Mask, MaskFlow, Unknown, takes_named_mask
from rnnrewrite.keras.model import (
    KerasModel,
    Layer,
    LayerCall,
    LayerOutput,
    Network,
    Weight,
    input_shape,
    map_tensors,
    tensors_in,
)
from rnnrewrite.keras.nest import is_object, without_tuples
from rnnrewrite.keras.operations import translate_operation
from rnnrewrite.keras.passes.wiring import attention_operands, unpack

_STEPWISE = catalog.ELEMENTWISE | {"Dense", "Embedding"}
"""They compute the same with or without a TimeDistributed around them."""
_RECURRENT = catalog.RECURRENT | catalog.CONV_LSTM | {"Bidirectional"}


@dataclass(frozen=True)
class Translation:
    program: Program
    inputs: list[str]
    """The variables that `forward` takes."""
    outputs: list[Expression]


def translate(model: KerasModel) -> Translation:
    program = Program(_float_type(model))
    inputs, values = [], []
    for name, tensor in zip(model.input_names, tensors_in(model.network.inputs)):
        layer, variable = tensor.call.layer, program.variable(f"{name}_" if name.startswith("x ") else name)
        dtype = input_type(layer)
        kind: Kind = "float" if dtype.kind == "f" else "bool" if dtype.kind == "b" else "int"
        value = Expression(variable, len(input_shape(layer) or ()), kind)
        if kind == "float" and dtype != program.dtype:
            value = program.bound(value.mapped(f"{{}}.to(torch.{program.dtype.name})"), name)
        inputs.append(variable)
        values.append(value)
    outputs = _Walker(model, program).network(model.network, values)
    return Translation(program, inputs, outputs)


def input_type(layer: Layer) -> np.dtype[Any]:
    name = layer.config.get("dtype") or "float32"
    return np.dtype(name["config"]["name"] if is_object(name) else name)


def _float_type(model: KerasModel) -> np.dtype[Any]:
    """Returns float64 for a model that has such weights. Narrower floats are widened to float32."""
    is_double = any(weight.value.dtype == np.float64 for layer in model.layers() for weight in layer.weights)
    stated = any("float64" in str(layer.config.get("dtype")) for layer in model.layers())
    return np.dtype(np.float64 if is_double and stated else np.float32)


class _Walker:
    def __init__(self, model: KerasModel, program: Program) -> None:
        self._program, self._release = program, model.release
        self._uses = Counter(call.layer for network in model.networks() for call in network.calls)
        self._counts_steps = any(map(_counts_up, model.layers()))
        self._attached: dict[Network, dict[LayerOutput, Mask]] = {}

    def network(
        self,
        network: Network,
        inputs: list[Expression],
        mask: Expression | None = None,
        training: bool | None = None,
    ) -> list[Expression]:
        """Translates one call of a model. `mask` travels with its first input."""
        if network not in self._attached:
            self._attached[network] = unpack(network, [self._release])[1]
        starts = tensors_in(network.inputs)
        values, attached = dict(zip(starts, inputs)), dict(self._attached[network])
        if mask:
            attached[starts[0]] = given = LayerOutput(LayerCall(starts[0].call.layer))
            values[given] = mask
        flow = MaskFlow(network, self._release, attached)
        for call in network.calls:
            flow.visit(call)
            if call.layer.is_a("InputLayer"):
                continue
            try:
                site = self._site(call, flow, values)
                if training is not None:
                    site.keywords.setdefault("training", training)
                outputs = self._apply(site)
            except Uncovered as problem:
                raise RefusedError(f"layer {call.layer.name!r} {problem}") from None
            for position, output in enumerate(outputs):
                is_mask = output.kind == "bool"
                wanted = "mask" if is_mask else f"x {call.layer.name}"
                values[LayerOutput(call, position)] = (
                    self._program.once if is_mask else self._program.bound
                )(output, wanted)
        return [values[tensor] for tensor in tensors_in(network.outputs)]

    def _site(self, call: LayerCall, flow: MaskFlow, values: dict[LayerOutput, Expression]) -> CallSite:
        if call.layer.role == "operation":
            return self._site_of_operation(call, values)
        layer, tensors = call.layer, tensors_in(call.args)
        keywords = {key: value for key, value in without_tuples(call.kwargs).items() if value is not None}
        if layer.is_a(*catalog.ATTENTION, *catalog.HEADED_ATTENTION):
            tensors = attention_operands(call)
        elif not tensors:
            tensors = call.inputs[:1]
        travelling = flow.unnamed(call)
        site = CallSite(
            self._program,
            self._release,
            layer,
            layer.name,
            [values[tensor] for tensor in tensors],
            map_tensors(keywords, values.__getitem__),
            masks=[self._mask(travelling.get(tensor), values) for tensor in tensors],
            is_only_call=self._uses[layer] == 1,
        )
        if _is_batch_norm(layer) and self._release in writers.BATCH_STATISTICS_USE_MASK:
            # Only training reads this mask, so one that cannot be computed is no reason to refuse.
            try:
                return replace(site, mask=self._mask(flow.named(call), values))
            except Uncovered:
                site.loses("the mask, in the statistics of a batch")
        if not takes_named_mask(layer) or not (mask := self._mask(named := flow.named(call), values)):
            return site
        if isinstance(named, LayerOutput) and self._counts_steps and layer.is_a(*_RECURRENT):
            mask = self._program.once(_fitted(mask, site), "mask")
        return replace(site, mask=mask)

    def _site_of_operation(self, call: LayerCall, values: dict[LayerOutput, Expression]) -> CallSite:
        owner, call = call.layer, in_keras_3(call)
        site = CallSite(self._program, self._release, call.layer, owner.name, [])
        args, keywords = without_tuples(call.args), without_tuples(call.kwargs)
        if call.layer.kind == "GetItem":
            args, keywords = (
                args[:1],
                {"key": map_tensors([*args, *keywords.values()][1], values.__getitem__)},
            )
        else:
            args += [keywords.pop(key) for key in list(keywords) if key in ("x", "x1", "x2", "indices")]
        if args and isinstance(args[0], list) and call.layer.kind in ("Concatenate", "Stack"):
            args = args[0]
        operands = [
            values[each] if isinstance(each, LayerOutput) else self._constant(each, owner, at)
            for at, each in enumerate(args)
            if each is not None
        ]
        return replace(site, inputs=operands, keywords=keywords)

    def _constant(self, operand: Any, owner: Layer, position: int) -> Expression:
        if isinstance(operand, Weight):
            if operand.value.dtype.kind != "f":
                return self._program.buffer(operand, operand.name, operand.value)
            return self._program.parameter(operand, operand.name, operand.value, frozen=not operand.trainable)
        array = np.array(operand["config"]["value"] if is_object(operand) else operand)
        if array.dtype.kind not in "biuf":
            raise Uncovered("has an operand that is neither a tensor nor made of numbers")
        if not array.ndim:
            return Expression(literal(array.item()), 0, "number")
        return self._program.buffer((owner, position), f"{owner.name}_constant", array)

    def _mask(self, mask: Mask, values: dict[LayerOutput, Expression]) -> Expression | None:
        if isinstance(mask, Unknown):
            raise Uncovered(f"needs a mask that only the code of layer {mask.layer!r} can compute")
        if mask is None:
            return None
        return self._program.once(self._mask_code(mask, values), "mask")

    def _mask_code(self, mask: LayerOutput | Computed, values: dict[LayerOutput, Expression]) -> Expression:
        if isinstance(mask, LayerOutput):
            x = values[mask]
            return x if x.kind == "bool" else Expression(as_mask(x), x.rank, "bool")
        match mask.operation, mask.operands:
            case "not_equal", (tensor, padding):
                return Expression(f"{values[tensor]} != {literal(padding)}", values[tensor].rank, "bool")
            case "any", (Computed("not_equal") as compared,) if values[compared.operands[0]].rank > 2:
                each = self._mask_code(compared, values)
                return each.becomes(f"({each}).any(-1)", -1)
        first, *others = filter(None, (self._mask(operand, values) for operand in mask.operands))
        if mask.operation == "any":  # A mask of the steps has no axis to spare.
            return first.becomes(f"{first}.any(-1)", -1) if first.rank > 2 else first
        if mask.operation == "join_in_time":
            return first.becomes(f"torch.cat([{first}, {others[0]}], dim=1)")
        return first.becomes(f"{first} {'&' if mask.operation == 'and' else '|'} {others[0]}")

    def _apply(self, site: CallSite) -> list[Expression]:
        layer = site.layer
        if layer.network:
            return self.network(layer.network, site.inputs, site.mask, site.keywords.get("training"))
        for loss in losses_of(layer):
            site.loses(loss)
        if layer.is_a("TimeDistributed"):
            return self._at_each_step(site)
        outputs = (OPERATIONS if layer.role == "operation" else LAYERS)[layer.kind](site)
        return [outputs] if isinstance(outputs, Expression) else outputs

    def _at_each_step(self, site: CallSite) -> list[Expression]:
        """Folds the steps into the batch, applies the wrapped layer, and unfolds them again."""
        inner = replace(site, layer=site.layer.parts["layer"])
        if inner.layer.is_a(*_STEPWISE) and not inner.config.get("noise_shape"):
            return self._apply(inner)
        learning = (layer for layer in inner.layer.walk() if layer.config.get("trainable", True))
        if self._release.generation == 3 and not site.is_inference and any(map(_is_batch_norm, learning)):
            site.loses("batch statistics for each step (all steps share them)")
        x, mask = site.x, site.mask
        leading = self._program.bound(
            Expression(f"{x.held if x.axes[:2] == (0, 1) else x}.shape[:2]", 0, "number"), "leading"
        )
        if mask:
            mask = self._program.once(mask.becomes(f"{mask}.flatten(0, 1)", -1), "mask")
        folded = [site.bound(_folded(each)) for each in site.inputs]
        is_usable = mask and (mask.rank > 1 or _is_batch_norm(inner.layer))
        outputs = self._apply(replace(inner, inputs=folded, mask=mask if is_usable else None))
        return [_unfolded(site.bound(y), leading) for y in outputs]


def _is_batch_norm(layer: Layer) -> bool:
    return any(each.is_a("BatchNormalization") for each in layer.unwrapped())


def _folded(x: Expression) -> Expression:
    if x.axes[:2] == (0, 1):
        return Expression(
            f"{x.held}.flatten(0, 1)", x.rank - 1, x.kind, tuple(axis - 1 for axis in x.axes[1:])
        )
    return x.becomes(f"{x}.flatten(0, 1)", -1)


def _unfolded(x: Expression, leading: Expression) -> Expression:
    if x.axes[:1] == (0,):
        return Expression(
            f"{x.held}.unflatten(0, {leading})", x.rank + 1, x.kind, (0, *(axis + 1 for axis in x.axes))
        )
    return x.becomes(f"{x}.unflatten(0, {leading})", 1)


def in_keras_3(call: LayerCall) -> LayerCall:
    """Spells an operation as `OPERATIONS` lists it, or raises RefusedError."""
    if call.layer.config.get("function") != "sequence_mask":
        return translate_operation(call, 3)
    if call.kwargs.get("dtype", "bool") != "bool":
        raise RefusedError(f"layer {call.layer.name!r} makes a mask that is not boolean")
    layer = Layer("SequenceMask", {"name": call.layer.name}, "operation")
    return LayerCall(layer, [*call.args, call.kwargs.get("maxlen")])


def _counts_up(layer: Layer) -> bool:
    """Whether it may make a mask from lengths. Tracing takes `sequence_mask` apart."""
    return layer.config.get("function") == "sequence_mask" or layer.kind == "CountUpTo"


def _fitted(mask: Expression, site: CallSite) -> Expression:
    """Extends a mask with masked steps to those of its sequence. A negative padding cuts it."""
    missing = f"{site.x.size(1)} - {mask.size(1)}"
    if any(layer.config.get("go_backwards") for layer in site.layer.walk()):
        # Keras's loop would cut a long one at its start and cuDNN at its end, so it is left to fail.
        missing = f"max({missing}, 0)"
    return mask.becomes(f"F.pad({mask}, (0, {missing}))")
