"""Masked-LM and next-sentence pre-training in PyTorch, on the fused encoder.

python examples/pretrain_pytorch.py [--optimizer lamb]
torchrun --nproc-per-node 2 examples/pretrain_pytorch.py [--fsdp]

This file has the loop for AdamW. `--optimizer lamb` runs MLPerf's benchmark, in mlperf_run.py.
"""

import argparse
import functools
import os
from collections.abc import Sequence

import mlperf_pytorch
import mlperf_run
import pretraining
import pretraining_options
import torch
from torch import Tensor, distributed, nn
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from bert_parity.encoders.pytorch import BertConfig, BertEncoder


class BertForPreTraining(nn.Module):
    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        width, eps = config.hidden_size, config.layer_norm_eps
        self.words = nn.Embedding(config.vocab_size, width)
        self.positions = nn.Embedding(config.max_position_embeddings, width)
        self.segments = nn.Embedding(config.type_vocab_size, width)
        self.embedding_norm = nn.Sequential(nn.LayerNorm(width, eps), nn.Dropout(config.hidden_dropout_prob))
        self.encoder = BertEncoder(config)
        self.word_head = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width, eps))
        self.word_bias = nn.Parameter(torch.zeros(config.vocab_size))
        self.sentence_head = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 2))
        for parameter in self.parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=config.initializer_range)

    def forward(self, ids: Tensor, segments: Tensor, mask: Tensor, asked: Tensor) -> tuple[Tensor, Tensor]:
        """Scores for the words at the flat positions `asked`, and for each pair of sentences."""
        positions = torch.arange(ids.shape[1], device=ids.device)
        hidden = self.embedding_norm(self.words(ids) + self.positions(positions) + self.segments(segments))
        hidden = self.encoder(hidden, mask, output_all_encoded_layers=False)[-1]
        words = self.word_head(hidden.flatten(0, 1)[asked])
        return nn.functional.linear(words, self.words.weight, self.word_bias), self.sentence_head(
            hidden[:, 0]
        )


def predict(model: nn.Module, batch: Sequence[Tensor], device: torch.device) -> list[tuple[Tensor, Tensor]]:
    """(scores, answers) for the masked words, and for the sentence pairs."""
    ids, segments, mask, labels, next_sentence = (tensor.to(device, non_blocking=True) for tensor in batch)
    asked = labels.flatten().nonzero()[:, 0]
    word_scores, sentence_scores = model(ids, segments, mask, asked)
    return [(word_scores.float(), labels.flatten()[asked]), (sentence_scores.float(), next_sentence)]


def mean_over_ranks(values: Tensor) -> Tensor:
    if distributed.is_initialized():
        values = values / distributed.get_world_size()
        distributed.all_reduce(values)
    return values


def loss_of(model: nn.Module, batch: Sequence[Tensor], device: torch.device) -> Tensor:
    words, sentences = predict(model, batch, device)
    # Ranks mask unequal numbers of words. Dividing by the mean count gives the joined batch's gradient.
    count = mean_over_ranks(words[0].new_full((), len(words[1])))
    return cross_entropy(*words, reduction="sum") / count.clamp(min=1e-6) + cross_entropy(*sentences)


def build_model(config: BertConfig, device: torch.device, seed: int, fsdp: bool) -> nn.Module:
    torch.manual_seed(seed)  # The same weights on every rank,
    model = BertForPreTraining(config).to(device)
    if not distributed.is_initialized():
        return model
    torch.manual_seed(seed + 1 + distributed.get_rank())  # and different dropout.
    if not fsdp:
        return nn.parallel.DistributedDataParallel(model)
    mesh = distributed.init_device_mesh(device.type, (distributed.get_world_size(),))
    for module in (*model.encoder.layer, model):
        fully_shard(module, mesh=mesh)
    return model


def build_optimizer(model: nn.Module, learning_rate: float) -> torch.optim.Optimizer:
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": pretraining.WEIGHT_DECAY},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    on_gpu = next(model.parameters()).is_cuda
    return torch.optim.AdamW(groups, learning_rate, eps=pretraining.EPSILON, fused=on_gpu)


def train(options: argparse.Namespace, device: torch.device, folder: str) -> None:
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if options.optimizer == "lamb":
        build = functools.partial(mlperf_pytorch.Learner, options, device)
        return mlperf_run.run(options, build, device.type, rank, ranks, folder)
    log, config = pretraining.Log(options, rank, ranks), pretraining.model_config(options)
    training, held_out = pretraining.datasets(options, config, rank, ranks, folder)
    loader = DataLoader(training, options.batch_size, shuffle=True, drop_last=True)

    model = build_model(config, device, options.seed, options.fsdp)
    optimizer = build_optimizer(model, pretraining.peak_learning_rate(options))
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda done: pretraining.learning_rate_factor(done, options.steps)
    )
    dtype = options.dtype or ("bfloat16" if device.type == "cuda" else "float32")
    autocast = torch.autocast(device.type, getattr(torch, dtype), enabled=dtype != "float32")
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == "float16")

    log.start(f"{ranks} x {device.type} in {dtype}")
    for step, batch in zip(range(1, options.steps + 1), pretraining.endless(loader), strict=False):
        with autocast:
            loss = loss_of(model, batch, device)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), pretraining.MAX_GRADIENT_NORM)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        schedule.step()
        if log.is_due(step):
            log.progress(step, mean_over_ranks(loss.detach()).item())

    if held_out:
        model.eval()
        tally = torch.zeros(2, 2, device=device)
        with torch.no_grad(), autocast:
            for batch in DataLoader(held_out, options.batch_size):
                for row, (scores, answers) in zip(tally, predict(model, batch, device), strict=True):
                    row[0] += (scores.argmax(1) == answers).sum()
                    row[1] += len(answers)
        log.evaluated(*mean_over_ranks(tally).flatten().tolist())
    log.finish()


def parse_options(words: Sequence[str] | None = None) -> argparse.Namespace:
    parser = pretraining_options.option_parser(__doc__)
    parser.add_argument(
        "--fsdp", action="store_true", help="under torchrun, shard the model; the default is DDP"
    )
    options = pretraining_options.parse(parser, words)
    if options.fsdp and options.optimizer == "lamb":
        parser.error("--fsdp needs --optimizer adamw: LAMB takes the norm of each whole parameter")
    if options.fsdp and not distributed.is_torchelastic_launched():
        parser.error("--fsdp needs torchrun")
    return options


def main(words: Sequence[str] | None = None) -> None:
    options, device = parse_options(words), torch.device("cpu")
    if options.device == "auto" and torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if distributed.is_torchelastic_launched():
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    with pretraining.workspace() as folder:
        train(options, device, folder)
    if distributed.is_initialized():
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
