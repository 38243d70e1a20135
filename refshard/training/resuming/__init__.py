"""Holding a resumed run to the one that was never interrupted, and naming what it has lost."""
