"""What a function reads and writes, what depends on what, what a block computes, and whether it is all well formed."""
