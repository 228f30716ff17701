"""Rewrites a `KerasModel` as config and weights, without building it."""
