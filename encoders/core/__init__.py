"""The contract between framework-free code and a framework."""
