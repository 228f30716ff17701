"""One editable view of GraphDef and FunctionDef, and the tools that work on it."""
