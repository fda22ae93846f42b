"""The table of suites."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterable

from benchmarks.case import Case

DTYPES = ("float16", "bfloat16")

# Name: (module, function, its arguments...). Those that need the most memory come last, when the others
# have left the card.
SUITES: dict[str, tuple[str, ...]] = {
    **{
        f"everyday-encode-{job}": ("everyday.encoding", "cases", job)
        for job in ("minilm", "base", "single", "long", "mpnet")
    },
    **{
        f"modernbert-{work}-{job}": ("everyday.modernbert", f"{work}_cases", job)
        for work in ("encoding", "training")
        for job in ("short", "long")
    },
    **{
        f"everyday-finetune-{job}": ("everyday.finetuning", f"{job}_cases")
        for job in ("loop", "trainer", "collator", "lora", "captured")
    },
    **{
        f"everyday-{job}-{name}": ("everyday.sentences", "cases", call, size)
        for job, call in (("sentences", "SentenceTransformer.encode"), ("rerank", "CrossEncoder.predict"))
        for name, size in (("minilm", "MiniLM-L6"), ("base", "BERT-base"))
    },
    **{
        f"layer-{model}-{lengths}-{dtype}": ("layer", "cases", model, lengths, dtype)
        for model, lengths in (("large", "full"), ("large", "wikipedia"), ("base", "wikipedia"))
        for dtype in DTYPES
    },
    **{f"attention-{dtype}": ("attention", "cases", dtype) for dtype in DTYPES},
    "operations": ("operations", "cases"),
    "serving": ("serving", "cases"),
    **{f"apex-{kind}": ("attention_modules", "cases", kind) for kind in ("self", "encdec")},
    **{f"decoder-{length}": ("decoder", "cases", length) for length in ("32", "128")},
    "processes": ("processes", "cases"),
    "stack": ("scaling", "stack_cases"),
    "scaling": ("scaling", "cases"),
    "float8-inference": ("mlperf", "inference_cases"),
    "mlperf": ("mlperf", "training_cases"),
    "pretraining": ("pretraining", "cases"),
}


def load_suite(name: str) -> Callable[[], Iterable[Case]]:
    module, function, *arguments = SUITES[name]
    return functools.partial(getattr(importlib.import_module(f"benchmarks.{module}"), function), *arguments)
