"""Searching for the fastest configurations, by timing them. See docs/tuning.md."""
