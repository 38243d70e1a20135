"""The commands on checkpoints."""
