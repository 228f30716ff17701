"""Writes a `KerasModel` as a Keras file, or traces it to a graph."""
