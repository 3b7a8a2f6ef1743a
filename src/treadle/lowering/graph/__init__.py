"""Lowering a graph to its host function."""
