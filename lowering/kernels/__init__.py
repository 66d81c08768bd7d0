"""The kernel table, and for each kernel the launches that solve a problem."""
