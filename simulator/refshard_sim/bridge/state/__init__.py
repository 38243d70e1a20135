"""Torch's side of the `sharded-tensor`, `save-plan`, `state-dict` and `fsdp` areas.

Each call takes and returns plain Python values, so it cannot take its answer from the model. Reproducers are
excerpts of this source, so it uses nothing of refshard's but `private`, and `mesh_of`, which they replace.
"""
