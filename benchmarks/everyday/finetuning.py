"""Fine-tuning a classifier: bfloat16 autocast, dropout 0.1, clipping and fused AdamW."""

from __future__ import annotations

import copy
import functools
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.case import OURS, Case, Goal
from benchmarks.everyday.race import (
    GRAPHED,
    ROUNDS,
    STOCK,
    Contender,
    Race,
    graphed,
    now,
    require_as_close,
    with_ready_mask,
)
from benchmarks.everyday.workload import Batch, Workload, tokenizer
from bert_parity.encoders.pytorch import CapturedStep, fuse_hugging_face

BASE = Workload("BERT-base", 32, 128)
DTYPE, LEARNING_RATE, STEPS, WARM_UP = "bfloat16", 1e-5, 10, 40


class _Models:
    """A stock model and its fused twin, and the check that their gradients agree."""

    def __init__(self, workload: Workload, adapt: Callable[[Any], Any] = lambda model: model) -> None:
        self._workload = workload
        self._start = adapt(workload.model(transformers.BertForSequenceClassification)).train()
        self.stock, self.fused = copy.deepcopy(self._start), fuse_hugging_face(copy.deepcopy(self._start))

    def _gradients(self, model: Any, autocast: bool) -> dict[str, torch.Tensor]:
        """Without dropout, joined by layer."""
        with torch.autocast(self._workload.device, torch.bfloat16, autocast):
            loss = model.eval()(**self._workload.batch(0, labelled=True)).loss
        trained = {name: x for name, x in model.named_parameters() if x.requires_grad}
        groups: dict[str, list[torch.Tensor]] = {}
        for name, gradient in zip(trained, torch.autograd.grad(loss, [*trained.values()]), strict=True):
            layer = name.partition(".layer.")[2].partition(".")[0]
            groups.setdefault(f"layer {layer}" if layer else "the rest", []).append(gradient.flatten())
        return {group: torch.cat(parts) for group, parts in groups.items()}

    def verify(self) -> None:
        exact = self._gradients(self._start, autocast=False)
        honest = self._gradients(copy.deepcopy(self._start).bfloat16(), autocast=False)
        for group, found in self._gradients(fuse_hugging_face(copy.deepcopy(self._start)), True).items():
            require_as_close(f"our gradient of {group}", found, exact[group], honest[group])


def _training_step(model: Any, capturable: bool = False) -> Callable[[Batch], torch.Tensor]:
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, LEARNING_RATE, fused=True, capturable=capturable)

    def step(batch: Batch) -> torch.Tensor:
        with torch.autocast(parameters[0].device.type, torch.bfloat16, cache_enabled=not capturable):
            loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def loop_cases(workload: Workload = BASE, steps: int = STEPS, warm_up: int = WARM_UP) -> list[Case]:
    models, draw = _Models(workload), functools.partial(workload.batch, labelled=True)
    contenders = {
        OURS: Contender(_training_step(models.fused), draw),
        STOCK: Contender(_training_step(models.stock), draw),
    }
    goal = Goal("Fine-tuning in a plain loop", 3.5)
    return Race(contenders, steps, warm_up).cases(str(workload), DTYPE, [goal], models.verify)


def captured_cases() -> list[Case]:
    models, draw = _Models(BASE), functools.partial(BASE.batch, to_cap=True, labelled=True)
    ours, stock = (_training_step(model, capturable=True) for model in (models.fused, models.stock))
    captured = CapturedStep(lambda **batch: ours(batch))
    contenders = {
        OURS: Contender(lambda batch: captured(**batch), draw),
        GRAPHED: Contender(graphed(lambda batch: stock(with_ready_mask(batch))), draw, fixed_shape=True),
    }
    goal = Goal("Fine-tuning as one captured step", 2.2)
    return Race(contenders, 2 * STEPS, 2 * WARM_UP).cases(str(BASE), DTYPE, [goal], models.verify)


class _Clock(transformers.TrainerCallback):
    def __init__(self, every: int) -> None:
        self.every, self.times = every, [now()]

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if state.global_step % self.every == 0:
            self.times.append(now())


def _pad(samples: list[dict[str, Any]]) -> Batch:
    """What the tokenizer's own collator gives, which takes several times as long."""
    longest = max(len(sample["input_ids"]) for sample in samples)
    batch = {name: np.zeros((len(samples), longest), np.int64) for name in samples[0] if name != "labels"}
    for name, array in batch.items():
        for row, sample in zip(array, samples, strict=True):
            row[: len(sample[name])] = sample[name]
    labels = torch.tensor([sample["labels"] for sample in samples])
    return {name: torch.from_numpy(array) for name, array in batch.items()} | {"labels": labels}


def _train(
    model: Any, workload: Workload, seeds: Sequence[int], every: int = 1, collator: Any = _pad
) -> list[float]:
    """An epoch of `Trainer` over tokenised samples, which it pads. Seconds a step, by runs of `every`."""
    words = tokenizer()
    encoded = words([text for seed in seeds for text in workload.texts(seed)])
    samples = [
        {"labels": at % 2, **dict(zip(encoded, fields, strict=True))}
        for at, fields in enumerate(zip(*encoded.values(), strict=True))
    ]
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=workload.sequences,
            num_train_epochs=1,
            learning_rate=LEARNING_RATE,
            bf16=True,
            use_cpu=workload.device == "cpu",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        arguments.device  # noqa: B018  (it counts the cards)
        arguments._n_gpu = min(arguments.n_gpu, 1)  # Else `Trainer` spreads each batch over all of them.
        clock = _Clock(every)
        trainer = transformers.Trainer(
            model, arguments, collator, train_dataset=samples, processing_class=words, callbacks=[clock]
        )
        trainer.remove_callback(transformers.PrinterCallback)
        if not np.isfinite(trainer.train().training_loss):
            raise AssertionError("the loss is not finite")
        trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
        del model._is_accelerate_prepared  # Else the next run would go without autocast, in float32.
    return (np.diff(clock.times) / every).tolist()


class _TrainerRace(Race):
    """`Trainer` owns its loop, so each contender makes one whole run, whose first steps warm it up."""

    def __init__(
        self, models: _Models, workload: Workload, steps: int, warm_up: int, collator: Any = _pad
    ) -> None:
        self._models, self._workload = {OURS: models.fused, STOCK: models.stock}, workload
        self._collator = collator
        self._seeds, self._every = range(1, 1 + warm_up + ROUNDS * steps), steps
        first_steps = {
            name: Contender(functools.partial(_train, model, workload), lambda seed: [seed])
            for name, model in self._models.items()
        }
        super().__init__(first_steps, steps, warm_up=0)

    def samples(self, name: str) -> list[float]:
        seconds = _train(self._models[name], self._workload, self._seeds, self._every, self._collator)
        return [1e3 * each for each in seconds[-ROUNDS:]]


def trainer_cases(workload: Workload = BASE, steps: int = STEPS, warm_up: int = WARM_UP) -> list[Case]:
    models, goal = _Models(workload), Goal("Fine-tuning under Trainer", 3.0)
    return _TrainerRace(models, workload, steps, warm_up).cases(str(workload), DTYPE, [goal], models.verify)


def collator_cases(workload: Workload = BASE, steps: int = STEPS, warm_up: int = WARM_UP) -> list[Case]:
    models, goal = _Models(workload), Goal("Fine-tuning under Trainer, with DataCollatorWithPadding")
    race = _TrainerRace(models, workload, steps, warm_up, transformers.DataCollatorWithPadding(tokenizer()))
    return race.cases(str(workload), DTYPE, [goal], models.verify)


def _with_lora(model: Any) -> Any:
    """The adapters start away from zero, so that both of their matrices have a gradient."""
    import peft

    config = peft.LoraConfig(
        task_type="SEQ_CLS", r=8, lora_alpha=16, lora_dropout=0.1, init_lora_weights=False
    )
    return peft.get_peft_model(model, config)


def lora_cases(workload: Workload = BASE, steps: int = STEPS, warm_up: int = WARM_UP) -> list[Case]:
    models, goal = _Models(workload, _with_lora), Goal("LoRA on query and value under Trainer", 2.0)
    return _TrainerRace(models, workload, steps, warm_up).cases(str(workload), DTYPE, [goal], models.verify)
