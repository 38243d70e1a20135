"""Why and where the runs of a FAIL differ. Nothing here can change a verdict."""
