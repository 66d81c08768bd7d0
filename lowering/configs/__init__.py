"""A kernel's configuration: rules of thumb, stored results, and predictions from them."""
