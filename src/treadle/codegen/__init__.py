"""Back ends: each turns lowered functions into the text that a compiler for the device takes."""
