"""One module for each annotation format. Each has `find_splits(listing)`, which gives [] for another format."""
