"""Steps that several rules share, each a few primitives."""
