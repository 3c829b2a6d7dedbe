"""The engine that applies mapping tables in both directions. It contains no tensor name of any architecture."""

from gpt2port.mapping.loading import Layout, find_builtin_layout, list_builtin_layouts, load_table, parse_table
from gpt2port.mapping.matching import TableMatch, match_tensors
from gpt2port.mapping.table import Table

__all__ = [
    "Layout",
    "Table",
    "TableMatch",
    "find_builtin_layout",
    "list_builtin_layouts",
    "load_table",
    "match_tensors",
    "parse_table",
]
