"""The table cells and sentences of a report."""
