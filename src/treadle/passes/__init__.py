"""Graph passes. `pipeline` lists them in the order in which they run."""
