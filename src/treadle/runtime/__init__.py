"""Loading and running compiled code. Nothing here knows the IR."""
