"""What knows the classes of another library. None of them is a dependency of fusedk's."""
