"""The calls that are particular to one operating system."""
