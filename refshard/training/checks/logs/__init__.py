"""What a run has shown, and what had left its tensors by then."""
