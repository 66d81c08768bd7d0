"""Random programs, made of the patterns, their near misses, views, writes and odd sizes."""
