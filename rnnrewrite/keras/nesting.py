"""Takes a nested model apart, for a cut, a mask or a stand-in."""

from rnnrewrite.keras.model import Call, Network, Tensor, map_tensors, tensors_in


def inline(network: Network, call: Call) -> None:
    """Replaces the call of a nested model by the calls within it."""
    inner = call.layer.network
    assert inner
    given = dict(zip(tensors_in(inner.inputs), tensors_in(call.args)))
    copies: dict[Call, Call] = {}

    def outside(tensor: Tensor) -> Tensor:
        return given.get(tensor) or Tensor(copies[tensor.call], tensor.position)

    for nested in inner.calls:
        if nested.inputs:
            args, kwargs = map_tensors([nested.args, nested.kwargs], outside)
            copies[nested] = network.insert(call, nested.layer, *args, **kwargs).call
    network.calls.remove(call)
    network.redirect({Tensor(call, at): outside(t) for at, t in enumerate(tensors_in(inner.outputs))})
