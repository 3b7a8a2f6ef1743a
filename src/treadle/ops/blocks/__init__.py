"""Weights that are stored in blocks of packed integers and scales: their formats, and the operators on them."""
