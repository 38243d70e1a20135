"""Checks of what lies beside the steps: the split of the data, dropout's masks, and what is logged and saved."""
