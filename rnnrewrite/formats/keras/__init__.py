"""Keras files of every generation. Reading one imports neither TensorFlow nor Keras."""

from rnnrewrite.formats.keras.cells import recurrent_layers
from rnnrewrite.formats.keras.metadata import KerasMetadata
from rnnrewrite.formats.keras.model import KerasModel
from rnnrewrite.formats.keras.reading import read
from rnnrewrite.formats.keras.writing import write

__all__ = ["KerasMetadata", "KerasModel", "read", "recurrent_layers", "write"]
