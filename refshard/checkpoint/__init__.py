"""Distributed checkpoints: save and load plans, and the files on disk."""
