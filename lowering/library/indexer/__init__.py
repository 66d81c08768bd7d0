"""The indexer by which sparse attention picks its keys."""
