"""An independent reference model of PyTorch's sharding."""
