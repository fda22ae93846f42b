"""Allowances, and the comparison of traces with what is expected."""
