"""The primitives, as rewrites of a function."""
