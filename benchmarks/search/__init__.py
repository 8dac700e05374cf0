"""The surrogate and the policies of `search_efficiency.py`."""
