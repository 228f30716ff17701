"""Many conversions at once, each in a process that may fail alone."""
