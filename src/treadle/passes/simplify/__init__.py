"""Passes that remove work: folding, identities and common subexpressions."""
