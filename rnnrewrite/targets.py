"""The runtimes that a model can be made fit for, and the formats that they read."""

from enum import Enum
from pathlib import Path
from typing import TypeVar

from rnnrewrite.errors import InputError

_C = TypeVar("_C", bound="Choice")


class Choice(str, Enum):
    """An option that users give by name."""

    def __str__(self) -> str:
        return str(self.value)

    @classmethod
    def parse(cls: type[_C], name: str, option: str) -> _C:
        try:
            return cls(name)
        except ValueError:
            raise InputError(f"unknown {option} {name!r}: choose from {', '.join(cls)}") from None


class Target(Choice):
    PORTABLE = "portable"
    CPU = "cpu"
    ROCM = "rocm"
    DIRECTML = "directml"
    ONNXRUNTIME = "onnxruntime"
    TENSORRT = "tensorrt"
    LITERT = "litert"


EVERY_TARGET = frozenset(Target)
TENSORFLOW_TARGETS = frozenset({Target.PORTABLE, Target.CPU, Target.ROCM, Target.DIRECTML})
GPU_TARGETS = frozenset({Target.ROCM, Target.DIRECTML})
ONNX_TARGETS = frozenset({Target.ONNXRUNTIME, Target.TENSORRT})


class Format(Choice):
    SAVEDMODEL = "savedmodel"
    GRAPHDEF = "graphdef"
    KERAS = "keras"
    H5 = "h5"
    ONNX = "onnx"
    TFLITE = "tflite"

    @property
    def suffix(self) -> str:
        return {Format.SAVEDMODEL: "", Format.GRAPHDEF: ".pb"}.get(self, f".{self}")

    @property
    def targets(self) -> tuple[Target, ...]:
        """The targets that read this format, the default first."""
        if self is Format.TFLITE:
            return (Target.LITERT,)
        readers = ONNX_TARGETS if self is Format.ONNX else TENSORFLOW_TARGETS
        return tuple(target for target in Target if target in readers)

    @staticmethod
    def of_output(path: Path) -> "Format":
        return next((kind for kind in Format if kind.suffix == path.suffix.lower()), Format.SAVEDMODEL)


class GateOrder(Choice):
    """How the parameter buffer of a cuDNN op is packed."""

    CUDNN = "cudnn"
    MIOPEN = "miopen"
