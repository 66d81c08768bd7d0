"""Plans for linear layers, einsums and other matrix products."""
