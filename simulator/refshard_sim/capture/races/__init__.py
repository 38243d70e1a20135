"""Finding races on a rank, from the order that CUDA and NCCL promise. Start at `watching`."""
