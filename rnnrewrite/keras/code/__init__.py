"""The code that a model holds or needs, and the installed Keras that runs it."""
