"""Running a target in its runtime, and recording what it computes."""
