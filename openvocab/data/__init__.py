"""Annotations: their readers, the table, splits and results files."""
