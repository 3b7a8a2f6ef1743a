"""The intermediate representation: expressions, loops and blocks, graph functions, and the module that holds them."""
