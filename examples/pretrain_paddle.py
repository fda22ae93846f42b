"""Masked-LM and next-sentence pre-training in Paddle, on the fused encoder.

python examples/pretrain_paddle.py [--optimizer lamb]
python -m paddle.distributed.launch --nproc_per_node 2 examples/pretrain_paddle.py

This file has the loop for AdamW. `--optimizer lamb` runs MLPerf's benchmark, in mlperf_run.py.
"""

import argparse
import functools
import zlib  # noqa: F401  (Paddle 2.6.2 breaks it, and with it h5py and CuPy, if Paddle is imported first.)
from collections.abc import Sequence

import mlperf_paddle
import mlperf_run
import numpy as np
import paddle
import pretraining
import pretraining_options
from paddle import Tensor, distributed, nn
from paddle.io import DataLoader
from paddle.nn.functional import cross_entropy

from bert_parity.encoders.paddle import BertConfig, BertEncoder
from bert_parity.encoders.paddle.health import kernel_problem
from bert_parity.fixtures import InputError


class BertForPreTraining(nn.Layer):
    def __init__(self, config: BertConfig, compute_dtype: str) -> None:
        super().__init__()
        width, eps = config.hidden_size, config.layer_norm_eps
        normal = nn.initializer.Normal(std=config.initializer_range)
        self.words = nn.Embedding(config.vocab_size, width, weight_attr=normal)
        self.positions = nn.Embedding(config.max_position_embeddings, width, weight_attr=normal)
        self.segments = nn.Embedding(config.type_vocab_size, width, weight_attr=normal)
        self.embedding_norm = nn.Sequential(nn.LayerNorm(width, eps), nn.Dropout(config.hidden_dropout_prob))
        self.encoder = BertEncoder(config, compute_dtype=compute_dtype)
        self.word_head = nn.Sequential(nn.Linear(width, width, normal), nn.GELU(), nn.LayerNorm(width, eps))
        self.word_bias = self.create_parameter([config.vocab_size], is_bias=True)
        self.sentence_head = nn.Sequential(
            nn.Linear(width, width, normal), nn.Tanh(), nn.Linear(width, 2, normal)
        )

    def forward(self, ids: Tensor, segments: Tensor, mask: Tensor, asked: Tensor) -> tuple[Tensor, Tensor]:
        """Scores for the words at the flat positions `asked`, and for each pair of sentences."""
        positions = paddle.arange(ids.shape[1])
        hidden = self.embedding_norm(self.words(ids) + self.positions(positions) + self.segments(segments))
        hidden = self.encoder(hidden, mask)[-1]
        words = self.word_head(paddle.gather(hidden.flatten(0, 1), asked))
        word_scores = (
            paddle.matmul(words, self.words.weight, transpose_y=True).astype("float32") + self.word_bias
        )
        return word_scores, self.sentence_head(hidden[:, 0]).astype("float32")


def predict(model: nn.Layer, batch: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """(scores, answers) for the masked words, and for the sentence pairs."""
    ids, segments, mask, labels, next_sentence = batch
    asked = labels.flatten().nonzero().flatten()
    word_scores, sentence_scores = model(ids, segments, mask, asked)
    return [(word_scores, paddle.gather(labels.flatten(), asked)), (sentence_scores, next_sentence)]


def mean_over_ranks(values: Tensor) -> Tensor:
    if distributed.get_world_size() > 1:
        values = values / distributed.get_world_size()
        distributed.all_reduce(values)
    return values


def loss_of(model: nn.Layer, batch: Sequence[Tensor]) -> Tensor:
    words, sentences = predict(model, batch)
    # Ranks mask unequal numbers of words. Dividing by the mean count gives the joined batch's gradient.
    count = mean_over_ranks(paddle.full([1], len(words[1]), "float32"))
    return cross_entropy(*words, reduction="sum") / count.clip(min=1e-6) + cross_entropy(*sentences)


def build_model(config: BertConfig, dtype: str, seed: int) -> nn.Layer:
    paddle.seed(seed)  # The same weights on every rank,
    model = BertForPreTraining(config, dtype)
    if distributed.get_world_size() == 1:
        return model
    paddle.seed(seed + 1 + distributed.get_rank())  # and different dropout.
    return paddle.DataParallel(model)


def build_optimizer(model: nn.Layer, schedule: paddle.optimizer.lr.LRScheduler) -> paddle.optimizer.Optimizer:
    matrices = {parameter.name for parameter in model.parameters() if parameter.ndim > 1}
    return paddle.optimizer.AdamW(
        schedule,
        epsilon=pretraining.EPSILON,
        parameters=model.parameters(),
        weight_decay=pretraining.WEIGHT_DECAY,
        apply_decay_param_fun=lambda name: name in matrices,
        grad_clip=nn.ClipGradByGlobalNorm(pretraining.MAX_GRADIENT_NORM),
    )


def train(options: argparse.Namespace, folder: str) -> None:
    rank, ranks, device = distributed.get_rank(), distributed.get_world_size(), paddle.get_device()[:3]
    if options.optimizer == "lamb":
        build = functools.partial(mlperf_paddle.Learner, options)
        return mlperf_run.run(options, build, device, rank, ranks, folder)
    log, config = pretraining.Log(options, rank, ranks), pretraining.model_config(options)
    training, held_out = pretraining.datasets(options, config, rank, ranks, folder)
    np.random.seed(options.seed + rank)  # Paddle's loader shuffles with NumPy's generator.
    loader = DataLoader(training, batch_size=options.batch_size, shuffle=True, drop_last=True)

    # On a CPU Paddle has neither `auto_cast` nor loss scaling, and only the encoder computes in `dtype`.
    dtype = options.dtype or ("bfloat16" if device == "gpu" else "float32")
    autocast = {
        "enable": device == "gpu" and dtype != "float32",
        "dtype": dtype if dtype == "float16" else "bfloat16",
    }
    scaler = paddle.amp.GradScaler(enable=device == "gpu" and dtype == "float16")
    model = build_model(config, dtype, options.seed)
    schedule = paddle.optimizer.lr.LambdaDecay(
        pretraining.peak_learning_rate(options),
        lambda done: pretraining.learning_rate_factor(done, options.steps),
    )
    optimizer = build_optimizer(model, schedule)

    log.start(f"{ranks} x {device} in {dtype}")
    for step, batch in zip(range(1, options.steps + 1), pretraining.endless(loader), strict=False):
        with paddle.amp.auto_cast(**autocast):
            loss = loss_of(model, batch)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.clear_grad()
        schedule.step()
        if log.is_due(step):
            log.progress(step, mean_over_ranks(loss.detach()).item())

    if held_out:
        model.eval()
        tally = np.zeros((2, 2), np.float32)
        with paddle.no_grad(), paddle.amp.auto_cast(**autocast):
            for batch in DataLoader(held_out, batch_size=options.batch_size):
                for row, (scores, answers) in zip(tally, predict(model, batch), strict=True):
                    row += (scores.argmax(1) == answers).numpy().sum(), len(answers)
        log.evaluated(*mean_over_ranks(paddle.to_tensor(tally)).flatten().tolist())
    log.finish()


def main(words: Sequence[str] | None = None) -> None:
    options = pretraining_options.parse(pretraining_options.option_parser(__doc__), words)
    if options.device == "cpu":
        paddle.set_device("cpu")
    with pretraining.workspace() as folder:
        # AdamW, its model's embeddings and losses, and the mean over ranks would silently do nothing.
        if (options.optimizer == "adamw" or distributed.get_world_size() > 1) and (
            problem := kernel_problem()
        ):
            raise InputError(f"{problem}, or give --device cpu, or --optimizer lamb in one process.")
        if distributed.get_world_size() > 1:
            distributed.init_parallel_env()
        train(options, folder)


if __name__ == "__main__":
    main()
