"""The inputs on which two models are compared: generated from what a model reveals, or given."""
