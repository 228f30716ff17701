"""Keras files of every generation: read, rewritten by passes, and written. Reading imports no Keras."""
