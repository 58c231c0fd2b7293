"""Parses the source files of the user's program."""

from __future__ import annotations

import ast
import linecache


def nodes_in(file: str) -> list[ast.AST]:
    """Return every node of the file's syntax tree, or none if it cannot be read or parsed."""
    try:
        return list(ast.walk(ast.parse("".join(linecache.getlines(file)))))
    except (SyntaxError, ValueError, RecursionError):
        return []
