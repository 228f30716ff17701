"""Hands a file's weights to the layers that own them, and gathers them again for writing."""

import re
from collections import deque
from dataclasses import replace

from rnnrewrite.errors import InputError, RefusedError
from rnnrewrite.keras import catalog
from rnnrewrite.keras.model import KerasModel, Layer, Weight
from rnnrewrite.keras.order import as_listed, as_loaded, leaves, weights_of
from rnnrewrite.keras.read.archive import Contents, folders


def _slots(layer: Layer) -> list[catalog.Slot] | None:
    if layer.role == "operation" or layer.network:
        return []
    return catalog.slots(layer.kind, layer.config) if layer.role == "builtin" else None


def _misfit(layer: Layer) -> InputError:
    return InputError(f"the weights do not fit layer {layer.name!r}: some are missing or left over")


def bind_hdf5(model: KerasModel, groups: dict[str, list[Weight]]) -> None:
    """HDF5 has one list for each top-level layer: all that trains within it, then all that does not."""
    expected = {top: [_slots(leaf) for leaf, _ in leaves(top, as_listed)] for top in model.network.listed}
    certain = [top for top, slots in expected.items() if any(slots)]
    if len(certain) == len(groups):  # Keras goes by position, so a separate weights file may use any names.
        owners = certain
    else:
        possible = [top for top, slots in expected.items() if any(slots) or None in slots]
        owners = [top for top in possible if top in certain or top.name in groups]
        owners = possible if len(possible) == len(groups) else owners
    if len(owners) != len(groups):
        raise InputError(f"it has weights for {len(groups)} layers, but {len(owners)} layers need them")
    for top, weights in zip(owners, groups.values()):
        _share_out(top, weights)


def _share_out(top: Layer, weights: list[Weight]) -> None:
    inside = leaves(top, as_listed)
    queue = deque(weights)
    for leaf, _ in inside:
        leaf.weights = []
    if top.is_a("Bidirectional") and _slots(inside[0][0]) is None:
        half = len(weights) // 2
        inside[0][0].weights, inside[1][0].weights = weights[:half], weights[half:]
        return
    for trainable in (True, False):
        for leaf, trains in inside:
            slots = _slots(leaf)
            for slot in slots or ():
                if (trains and slot.trainable) == trainable:
                    if not queue:
                        raise _misfit(top)
                    leaf.weights.append(Weight(slot.name, queue.popleft().value, slot.folder, slot.trainable))
            # Only the names tell where the weights of an unknown class end.
            scope = rf"(?:^|/)(?:forward_|backward_)?{re.escape(leaf.name)}(?:_\d+)?/"
            while slots is None and (trains or not trainable) and queue:
                if len(inside) > 1 and not re.search(scope, queue[0].name):
                    break
                own = len(inside) == 1 and "/" not in queue[0].name
                own = own or bool(re.search(scope + "[^/]*$", queue[0].name))
                leaf.weights.append(replace(queue.popleft(), folder="" if own else None, trainable=trainable))
    if queue:
        raise _misfit(top)


def bind_archive(model: KerasModel, contents: Contents) -> None:
    """Takes the layers' share out of `contents`."""
    for layer, folder in folders(model.root, model.release.generation, as_listed).items():
        if layer.network or layer.parts:
            continue
        below = {
            path[len(folder) + 1 :]: contents.variables.pop(path)
            for path in sorted(contents.variables)
            if f"{path}/".startswith(f"{folder}/")
        }
        layer.assets = {
            path[len(folder) + 1 :]: data
            for path, data in contents.assets.items()
            if path.startswith(f"{folder}/")
        }
        slots = _slots(layer)
        if slots is None:
            layer.weights = [
                Weight("weight", value, sub) for sub, values in below.items() for value in values
            ]
            continue
        below = {("cell" if layer.is_a(*catalog.CUDNN) else sub.lstrip("_")): v for sub, v in below.items()}
        if not all(len(below.get(s.folder, ())) == sum(t.folder == s.folder for t in slots) for s in slots):
            raise _misfit(layer)
        layer.weights = [Weight(s.name, below[s.folder].pop(0), s.folder, s.trainable) for s in slots]
        if any(values for sub, values in below.items() if "seed_generator" not in sub):
            raise _misfit(layer)
    for path in contents.variables:
        if path.partition("/")[0] not in ("optimizer", "metrics", "_metrics", "compiled_metrics"):
            raise InputError(f"it has weights at {path!r} that belong to none of its layers")


def gather_hdf5(model: KerasModel) -> dict[str, list[Weight]]:
    groups = {}
    for top in as_loaded(model.network):
        for layer in top.walk():
            if layer.assets:
                raise RefusedError(f"HDF5 cannot hold the vocabulary of layer {layer.name!r}")
            if (
                model.container == "archive"
                and _slots(layer) is None
                and any(w.folder for w in layer.weights)
            ):
                raise RefusedError(f"only the code of layer {layer.name!r} knows the order of its weights")
        named: dict[str, Weight] = {}
        for trainable in (True, False):
            for leaf, weight in weights_of(top, as_loaded, trainable=trainable):
                name = f"{leaf.name}/{weight.name}:0" if _slots(leaf) is not None else weight.name
                while name in named:
                    name = f"{len(named)}/{name}"
                named[name] = replace(weight, name=name)
        groups[top.name] = list(named.values())
    return groups


def gather_archive(model: KerasModel) -> Contents:
    contents = Contents()
    generation = model.release.generation
    for layer, folder in folders(model.root, generation, as_loaded).items():
        contents.variables[folder] = []
        for weight in layer.weights:
            if weight.folder is None:
                raise RefusedError(f"only the code of layer {layer.name!r} knows where its weights belong")
            private = "_" if generation == 2 and layer.is_a("MultiHeadAttention") else ""
            path = f"{folder}/{private}{weight.folder}".rstrip("/")
            contents.variables.setdefault(path, []).append(weight.value)
        contents.assets.update({f"{folder}/{name}": data for name, data in layer.assets.items()})
    return contents
