"""The rules that we ship. Importing this package registers them."""

from refshard.ops.rules import indexing, pointwise, products, reductions, views

__all__ = ["indexing", "pointwise", "products", "reductions", "views"]
