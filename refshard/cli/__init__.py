"""The command line: thin commands over the model, and the only part of it that loads the simulator."""
