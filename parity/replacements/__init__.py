"""`bert-parity check --module`: the apex, Ascend and FasterTransformer replacements against oracles."""
