"""Writers of model-labelled datasets. Each knows its format, and gives the files without touching the disk."""
