"""The commands that ask the model: who holds, sends or reads what, and which strategy an op takes."""
