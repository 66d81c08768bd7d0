"""Everything between a recognised op and a running kernel."""
