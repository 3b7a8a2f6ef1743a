"""`Schedule`: rewrites of a function's loops, each of which proves that it keeps the answer."""
