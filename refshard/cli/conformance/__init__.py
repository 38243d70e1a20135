"""The commands that hold torch to the model, and list where it is wrong."""
