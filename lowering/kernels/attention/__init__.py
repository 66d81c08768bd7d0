"""Softmax attention: split-K decoding for few queries, and flash attention for more."""
