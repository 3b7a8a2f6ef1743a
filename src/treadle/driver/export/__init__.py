"""Exporting a compiled model as a shared library or as C."""
