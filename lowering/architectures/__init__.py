"""A file for each kind of processor, with its features, limits and costs."""
