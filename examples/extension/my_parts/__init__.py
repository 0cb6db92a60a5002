"""A package that adds a neck, a dataset format and a detector to openvocab."""

from my_parts.box_table import find_splits
from openvocab.plugins import Plugin

PLUGIN = Plugin(parts=("my_parts.neck", "my_parts.grid"), formats=(find_splits,))
