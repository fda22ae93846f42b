"""Running a loaded Hugging Face model on the fused kernels.

Only classes change. Modules, parameters and their names stay, so whatever goes by those (saving, optimisers,
output capture, checkpointing, FSDP's wrapping) works as before. The kernels stand in for a module only if it
is known to be stock, which is checked on every call.

A call goes from `heads` through `model` to `whole`, or else to `layers`: by way of the fused encoder
where a family has BERT's, and otherwise by way of `staged`. They ask the three inspections about the modules
and `calls` about the arguments, and those go by the allow-list in `stock`. `families` and `parts` say where
each family keeps what.
"""

from bert_parity.encoders.pytorch.huggingface.classes import FUSED
from bert_parity.encoders.pytorch.huggingface.swapping import fuse, keep_mask_small, unfuse

__all__ = ["fuse", "unfuse"]

# Saved models look up their layers' and encoder's classes here, and those of release 0.1 their hook too.
globals().update({cls.__name__: cls for cls in FUSED.values() if cls.__module__ == __name__})
_keep_mask_small = keep_mask_small
