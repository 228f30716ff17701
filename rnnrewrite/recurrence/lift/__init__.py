"""Each way of writing a recurrent layer, read as a `Recurrence`. Imports no TensorFlow."""
