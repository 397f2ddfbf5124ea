"""Each reader gives a `Source`: its input as Arrow batches."""
