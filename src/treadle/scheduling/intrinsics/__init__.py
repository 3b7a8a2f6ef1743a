"""Tensor intrinsics: their registry, and those that are built in."""
