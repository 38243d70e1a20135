"""Whether the candidate starts as the reference does.

The reference is given the candidate's start, which would hide any fault in it. So only what both runs drew at random,
from like distributions, may differ. What either loaded or computed must be equal, and so must replicas.
"""
