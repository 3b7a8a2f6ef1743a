"""Passes that choose how tensors lie in memory, and which axes a GEMM sees."""
