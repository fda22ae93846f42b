"""What is particular to `check --module`: the apex, Ascend and FasterTransformer modules' oracles."""
