"""The training script that every case runs, in plain torch.

A reproducer is this package's text, less the branches that its case never takes. So it uses nothing of refshard's but
the fields of a `case`, its `net`, a `block` and a `plan`, and always under those names.
"""
