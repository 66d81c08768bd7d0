"""Compile, cache, load and launch: a small file for each platform."""
