"""Keeps the layers that are random in training as still, outside it, as their writer had them."""

from rnnrewrite.errors import RefusedError
from rnnrewrite.keras import writers
from rnnrewrite.keras.model import KerasModel, Release

_SAME_IN_TRAINING = ("CenterCrop", "Rescaling", "Resizing")


def forget_recorded_training(model: KerasModel) -> list[str]:
    """Removes the `training` arguments that the writer ignored. Returns the layers that would train."""
    if model.release not in writers.RECORDED_TRAINING_IS_IGNORED:
        return []
    trained = []
    for network in model.networks():
        for call in network.calls:
            if call.kwargs.pop("training", None) and not call.layer.is_a(*_SAME_IN_TRAINING):
                trained.append(call.layer.name)
    return trained


def require_same_crop(model: KerasModel, reader: Release) -> None:
    traits = (writers.RANDOM_CROP_RESIZES, writers.RANDOM_CROP_RESTS)
    if not any(model.release in trait and reader in trait for trait in traits):
        for layer in model.layers():
            if layer.is_a("RandomCrop"):
                raise RefusedError(
                    f"outside training, the RandomCrop {layer.name!r} does something else than it did in "
                    f"Keras {model.release}"
                )
