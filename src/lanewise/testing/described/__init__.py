"""Operators that are described by their shapes and a reference, so that they need no family."""
