"""The methods of `Schedule`, a class for each family of primitives."""
