"""The exception that ends a run early. `BadInput` is in `search_spaces.errors`."""


class Halted(Exception):
    """The run cannot continue at present. Its finished stages are stored."""
