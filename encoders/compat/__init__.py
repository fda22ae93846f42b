"""MLPerf's flags, apex's attention, Ascend's attention op and FasterTransformer's decoder."""
