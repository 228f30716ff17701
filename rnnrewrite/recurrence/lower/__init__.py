"""Each way of running a `Recurrence`."""
