"""How a module says that its calls follow each other, as those of a torch module that changes its buffers do."""

STATE = "state"
"""The attribute of a module that has, for each output that is the next value of an input, the name of that input."""

BUFFERS = "buffers"
"""The attribute that names the inputs of that kind which belong to the model, and not to its caller."""

RESULTS = "results"
"""The attribute that says how many outputs are the source's own results. The rest are there only as state."""

INITIAL_STATE = "initial_state"
"""The function whose outputs, all constants, are the buffers' first values by name. Any others start as zeros."""
