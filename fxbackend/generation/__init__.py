"""A loop for generating tokens that keeps its state on the device. It knows no library."""
