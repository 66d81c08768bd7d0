"""Writes to a KV cache."""
