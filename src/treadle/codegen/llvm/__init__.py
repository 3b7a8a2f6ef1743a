"""LLVM IR, written as text. Tiles are unrolled and loops vectorised here, so that LLVM has little left to optimise."""
