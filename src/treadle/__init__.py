"""Treadle: a tensor compiler."""
