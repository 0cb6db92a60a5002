"""What can be told about a config or a model before any work is done with it."""
