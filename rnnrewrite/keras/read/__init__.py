"""Reads every kind of Keras file into one form, a `KerasModel`."""
