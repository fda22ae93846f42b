"""Running a model on a fixture and recording what it computes."""
