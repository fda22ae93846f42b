"""sentence-transformers' two calls in float16, from texts to NumPy arrays."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from typing import Any

import sentence_transformers
import transformers

from benchmarks.case import OURS, Case, Goal
from benchmarks.everyday.race import STOCK, Contender, Race, require_as_close
from benchmarks.everyday.workload import Workload, tokenizer
from bert_parity.encoders.pytorch import fuse_hugging_face

BATCHES_A_CALL = 16


def _pair(text: str) -> tuple[str, str]:
    words = text.split()
    cut = max(1, len(words) // 4)
    return " ".join(words[:cut]), " ".join(words[cut:])


def job_cases(workload: Workload, call: str, batches: int = BATCHES_A_CALL) -> list[Case]:
    """`call` is "SentenceTransformer.encode" or "CrossEncoder.predict"."""
    class_name, method = call.split(".")
    pairs = class_name == "CrossEncoder"
    head = transformers.BertForSequenceClassification if pairs else transformers.BertModel
    with tempfile.TemporaryDirectory() as folder:
        workload.model(head, num_labels=1).save_pretrained(folder)
        tokenizer().save_pretrained(folder)
        load = getattr(sentence_transformers, class_name)
        exact, stock, fused = (load(folder, device=workload.device, local_files_only=True) for _ in range(3))

    def draw(seed: int) -> list[Any]:
        texts = [text for part in range(batches) for text in workload.texts(seed * batches + part)]
        return list(map(_pair, texts)) if pairs else texts

    def step(model: Any) -> Callable[[list[Any]], Any]:
        run = getattr(model, method)
        return lambda texts: run(texts, batch_size=workload.sequences, show_progress_bar=False)

    contenders = {
        OURS: Contender(step(fuse_hugging_face(fused.half())), draw),
        STOCK: Contender(step(stock.half()), draw),
    }
    race = Race(contenders, steps=2, warm_up=8)

    def verify() -> None:
        texts = draw(10**6)
        require_as_close(OURS, step(fused)(texts), step(exact)(texts), step(stock)(texts))

    described = f"{workload.size}, {batches} batches of {workload.sequences} x up to {workload.cap}"
    return race.cases(described, "float16", [Goal(f"`{call}`", 1.8)], verify)


def cases(call: str, size: str) -> list[Case]:
    return job_cases(Workload(size, 32, 128), call)
