"""One pointwise IR: traced from PyTorch, and written as C++, PyTorch, text and its derivative."""
