"""Seeded fuzzers. Each module's `check(seed)` yields what became of each input, and raises at a fault."""
