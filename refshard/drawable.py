"""Lets layouts, plans and arrays draw themselves in a notebook."""


class Drawable:
    """A value that has a picture."""
