"""Passes that work element by element or block by block, and concatenation."""
