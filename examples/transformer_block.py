"""A tensor-parallel transformer block on an uneven 3x2 mesh, in plain numpy. It needs two all-reduces.

Run with `python examples/transformer_block.py`. The same function runs on whole arrays and on `DistArray`s.
"""

import numpy as np

import refshard as rs

BATCH, TOKENS, WIDTH, HEADS, HEAD_WIDTH, HIDDEN = 7, 5, 8, 3, 4, 11

# 7 sequences over dp=3 split as 3, 3, 1. Over tp=2, 3 heads split as 2, 1 and 11 hidden units as 6, 5.
MESH = rs.Mesh((3, 2), names=("dp", "tp"))
ACTIVATIONS = "S(0),R"
WEIGHTS = {
    "query": ((WIDTH, HEADS, HEAD_WIDTH), "R,S(1)"),
    "key": ((WIDTH, HEADS, HEAD_WIDTH), "R,S(1)"),
    "value": ((WIDTH, HEADS, HEAD_WIDTH), "R,S(1)"),
    "out": ((HEADS, HEAD_WIDTH, WIDTH), "R,S(0)"),
    "up": ((WIDTH, HIDDEN), "R,S(1)"),
    "down": ((HIDDEN, WIDTH), "R,S(0)"),
}


def layer_norm(x):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5)


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def gelu(x):
    return 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def summed(x):
    """A row-parallel layer leaves each rank with a term of its output. This is the all-reduce that adds them up."""
    return x.redistribute(ACTIVATIONS) if isinstance(x, rs.DistArray) else x


def block(x, weights):
    normed = layer_norm(x)
    query, key, value = (np.einsum("btw,whd->bhtd", normed, weights[name]) for name in ("query", "key", "value"))
    scores = query @ key.mT / np.sqrt(HEAD_WIDTH) + np.triu(np.full((TOKENS, TOKENS), -np.inf), 1)
    x = x + summed(np.einsum("bhtd,hdw->btw", softmax(scores) @ value, weights["out"]))
    return x + summed(gelu(layer_norm(x) @ weights["up"]) @ weights["down"])


def main():
    generator = np.random.default_rng(0)
    x = generator.normal(size=(BATCH, TOKENS, WIDTH))
    weights = {name: generator.normal(size=shape) / 3 for name, (shape, _) in WEIGHTS.items()}
    sharded = {name: rs.distribute(weights[name], MESH, placements) for name, (_, placements) in WEIGHTS.items()}

    with rs.trace() as sent:
        result = block(rs.distribute(x, MESH, ACTIVATIONS), sharded)

    print(sent)
    np.testing.assert_allclose(result.full(), block(x, weights), atol=1e-12)
    assert sent.collectives == [rs.Collective.ALL_REDUCE] * 2
    print(f"{result!r} equals the dense result")


if __name__ == "__main__":
    main()
