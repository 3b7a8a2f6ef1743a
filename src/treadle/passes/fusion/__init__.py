"""Grouping operators, and making a kernel of each group."""
