"""A rewritten model, turned into another format."""
