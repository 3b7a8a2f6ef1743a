"""Passes for low precision: int8 and bfloat16."""
