"""The C++ text that turns a kernel file into one kernel."""
