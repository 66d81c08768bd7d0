"""Kernel sources, read at run time, and the source of the launcher."""
