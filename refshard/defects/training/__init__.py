"""Where the features of parallel training meet."""
