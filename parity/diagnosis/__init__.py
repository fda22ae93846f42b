"""Naming the cause of a mismatch, by replaying known faults in the oracle."""
