"""Runs real `torch.distributed` on local processes and checks it against the model."""
