"""Plans for the kernels of `csrc/cpu/`, which are compiled into the extension."""
