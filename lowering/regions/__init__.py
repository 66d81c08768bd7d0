"""Launch lists: their programs, how their steps share launches, and how they run."""
