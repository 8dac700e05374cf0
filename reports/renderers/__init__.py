"""Renders a report as CSV, Markdown, LaTeX, HTML and terminal output."""
