"""One module for each annotation format. Each has `find_splits(path)`, which gives [] if the format is not its own."""
