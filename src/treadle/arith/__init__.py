"""Index algebra: simplification, bounds, inverses of affine maps, and proofs."""
