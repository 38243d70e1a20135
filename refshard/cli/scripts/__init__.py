"""The commands that run a user's training script, and the one that writes example scripts to try them on."""
