"""Lets `torch.load` open whole modules that release 0.1.0 saved: their pickles name our files of then."""

import sys

from bert_parity.encoders.compat import apex, decoder_plain, mlperf
from bert_parity.encoders.layer import steps


def register_old_names() -> None:
    sys.modules["bert_parity.encoders.mlperf"] = mlperf
    sys.modules["bert_parity.encoders.replacements.apex"] = apex
    sys.modules["bert_parity.encoders.replacements.decoder_plain"] = decoder_plain
    vars(sys.modules["bert_parity.encoders.layer"])["LayerSpec"] = steps.LayerSpec
