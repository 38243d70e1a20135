"""The commands that run a user's training script."""
