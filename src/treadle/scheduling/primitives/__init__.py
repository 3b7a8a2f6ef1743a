"""The primitives: each with its signature, its example, its conditions and its rewrite."""
