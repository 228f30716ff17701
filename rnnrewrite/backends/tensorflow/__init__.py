"""TensorFlow itself, which reads SavedModels and frozen graphs."""
