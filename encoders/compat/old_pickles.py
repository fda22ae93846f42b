"""Lets whole models that release 0.1.0 pickled be opened: they name modules that have since moved."""

import sys

from bert_parity.encoders.compat import apex, decoder_plain, mlperf
from bert_parity.encoders.layer import steps


def register_old_names() -> None:
    sys.modules["bert_parity.encoders.mlperf"] = mlperf
    sys.modules["bert_parity.encoders.replacements.apex"] = apex
    sys.modules["bert_parity.encoders.replacements.decoder_plain"] = decoder_plain
    vars(sys.modules["bert_parity.encoders.layer"])["LayerSpec"] = steps.LayerSpec
