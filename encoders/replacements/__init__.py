"""apex's attention modules, Ascend's attention op and FasterTransformer's decoder, free of any framework."""
