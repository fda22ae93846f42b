"""A result as text, as JSON and as a web page."""
