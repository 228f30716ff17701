"""Keeps what Keras emitted at masked steps, from before it was part of TensorFlow.

`Bidirectional` repeated the last valid output, where later releases emit zeros. Up to 2.2.4, a row that
starts with masked steps emitted its initial state there, where later releases emit zeros too.
"""

from rnnrewrite.errors import RefusedError
from rnnrewrite.keras import catalog, writers
from rnnrewrite.keras.model import Call, Layer, Network, Release, Tensor, map_tensors, tensors_in
from rnnrewrite.keras.operations import Builder, operation
from rnnrewrite.keras.passes.wiring import MaskPlan

_MERGE_KINDS = {"concat": "Concatenate", "sum": "Add", "mul": "Multiply", "ave": "Average"}
_STEPWISE = (catalog.KEEPS_MASK - {"Softmax", "GroupNormalization"}) | catalog.MERGES


def keep_masked_outputs(plan: MaskPlan, writer: Release, generation: int, notes: list[str]) -> None:
    if writer not in writers.BIDIRECTIONAL_REPEATS:
        return
    for call, mask in list(plan.named.items()):
        layer = call.layer
        if mask is None or not layer.is_a("Bidirectional", *catalog.RECURRENT):
            continue
        settings = next(layer.unwrapped()).config
        if settings.get("return_sequences") and not _padding_is_read(plan, Tensor(call)):
            continue
        starts_with_state = writer in writers.STATE_BEFORE_FIRST_STEP and call.kwargs.get("initial_state")
        if layer.parts and (settings.get("return_sequences") or starts_with_state):
            halves = _split(plan.network, call, plan.tensor(mask, call, generation), generation)
            notes.append(f"layer {layer.name!r} became two layers, to keep Keras {writer}'s padded outputs")
        elif starts_with_state:
            call.kwargs["mask"] = plan.tensor(mask, call, generation)
            halves = [call]
        else:
            continue
        del plan.named[call]
        for half in halves if starts_with_state else ():
            _emit_initial_state(plan.network, half, generation)


def _padding_is_read(plan: MaskPlan, sequence: Tensor) -> bool:
    """False if all that follows works step by step, up to layers that skip the masked steps."""
    tainted = {sequence}
    for call in plan.network.calls:
        if tainted.isdisjoint(call.inputs):
            continue
        layer = call.layer
        stepwise = layer.is_a("TimeDistributed", *_STEPWISE)
        if stepwise or (layer.is_a("Concatenate") and layer.config.get("axis") == -1):
            tainted.add(Tensor(call))
        elif not (layer.is_a("Bidirectional", *catalog.RECURRENT) and plan.named.get(call)):
            return True
    return not tainted.isdisjoint(tensors_in(plan.network.outputs))


def _split(network: Network, call: Call, mask: Tensor, generation: int) -> list[Call]:
    """The call becomes the merge of two new ones, and so keeps its name and its readers."""
    wrapper = call.layer
    mode = wrapper.config.get("merge_mode")
    if mode not in _MERGE_KINDS:
        raise RefusedError(f"later releases of Keras pad the two outputs of layer {wrapper.name!r} otherwise")
    states = tensors_in(call.kwargs.get("initial_state"))
    middle = len(states) // 2
    halves = []
    for (side, part), start in zip(wrapper.parts.items(), (states[:middle], states[middle:])):
        if part not in network.layers:
            part.config["name"] = f"{wrapper.name}_{side.removesuffix('_layer')}"
            part.config["trainable"] = all(each.config.get("trainable", True) for each in (wrapper, part))
        kwargs = call.kwargs | {"mask": mask} | ({"initial_state": start} if start else {})
        halves.append(network.insert(call, part, *call.args, **kwargs).call)
    forward, backward = halves
    count = 2 if forward.layer.weights[1].value.shape[1] == 4 * forward.layer.weights[1].value.shape[0] else 1
    finals = [Tensor(half, 1 + at) for half in halves for at in range(count)]
    network.redirect({Tensor(call, 1 + at): final for at, final in enumerate(finals)})

    build = Builder(network, call, generation)
    second = Tensor(backward)
    if backward.layer.config.get("return_sequences"):
        second = build("flip", second, axis=1)
    # Multiplying by one sheds the mask, which Keras 3's Multiply would act on.
    first = build("multiply", Tensor(forward), 1) if mode == "mul" else Tensor(forward)
    merges = (other.layer for other in network.calls if other.layer.name == wrapper.name)
    config = {"name": wrapper.name, "trainable": True, "dtype": wrapper.config.get("dtype")}
    call.layer = next((layer for layer in merges if layer is not wrapper), Layer(_MERGE_KINDS[mode], config))
    call.args, call.kwargs = [[first, second]], {}
    return halves


def _emit_initial_state(network: Network, call: Call, generation: int) -> None:
    """Selects the initial state wherever no valid step has been seen yet."""
    following = network.calls[network.calls.index(call) + 1 :]
    after = following[0] if following else None

    def add(name: str, *operands: object, **settings: object) -> Tensor:
        made = operation(generation, name, f"{call.layer.name}_{name}", *operands, **settings)
        return network.insert(after, made.layer, *made.args, **made.kwargs)

    mask, state = call.kwargs["mask"], tensors_in(call.kwargs["initial_state"])[0]
    if call.layer.config.get("return_sequences"):
        steps = add("flip", mask, axis=1) if call.layer.config.get("go_backwards") else mask
        seen = add("not_equal", add("cumsum", add("cast", steps, dtype="int32"), axis=1), 0)
        state = add("expand_dims", state, axis=1)
    else:
        seen = add("any", mask, axis=-1)
    selected = add("where", add("expand_dims", seen, axis=-1), Tensor(call), state)
    for reader in following:
        reader.redirect({Tensor(call): selected})
    network.outputs = map_tensors(network.outputs, lambda old: selected if old == Tensor(call) else old)
