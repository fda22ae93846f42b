"""Training parity: every target takes the same steps, each with its own framework's optimiser."""
