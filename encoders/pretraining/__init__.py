"""MLPerf's pre-training model and its optimiser, written once for every framework."""
