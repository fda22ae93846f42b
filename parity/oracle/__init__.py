"""BERT in plain array code: exact in float64, or honest in a narrower dtype."""
