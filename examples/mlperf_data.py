"""The benchmark's batches: read in an order that any step can enter, by processes that run ahead."""

import collections
import contextlib
import itertools
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from bert_parity.fixtures import BertConfig, InputError, ShardDataset

# Token ids, segment ids, the mask, the masked words' labels and the next-sentence labels.
Batch = tuple[np.ndarray, ...]

_BATCHES_AHEAD = 4  # For each reader.


def shard_files(paths: Sequence[str | Path]) -> list[Path]:
    """Only listed: a run reads a few dozen of Wikipedia's thousands of shards, and opens no others."""
    files = []
    for path in map(Path, paths):
        found = sorted([*path.glob("*.hdf5"), *path.glob("*.h5")]) if path.is_dir() else [path]
        if not found or not found[0].exists():
            raise InputError(f"{path}: is no shard and holds none. Give .hdf5 files, or their folder.")
        files += found
    return files


def forget_cached(files: Iterable[Path]) -> None:
    """MLPerf times a run whose data is not yet in the operating system's cache."""
    for path in files:
        with contextlib.suppress(OSError), path.open("rb") as file:  # Its reader will say what is wrong.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _samples_of(path: Path, config: BertConfig) -> ShardDataset:
    """Padded to the model's positions, so that shards of any kind and length can share a batch."""
    shard = ShardDataset(path)
    if shard.max_length > config.max_position_embeddings:
        raise InputError(
            f"{path}: its samples have {shard.max_length} positions. Give a --config with as many."
        )
    shard.max_length = config.max_position_embeddings
    return shard


def _stacked(places: Iterable[tuple[ShardDataset, int]], config: BertConfig) -> Batch:
    samples = []
    for shard, index in places:
        samples.append(sample := shard[index])
        words, segments = max(sample.input_ids.max(), sample.masked_lm_labels.max()), sample.segment_ids.max()
        if words >= config.vocab_size or segments >= config.type_vocab_size:
            raise InputError(
                f"{shard.paths[0]}: sample {index} has ids up to {words} and segments up to {segments}. "
                "Give a --config with a larger vocab_size or type_vocab_size."
            )
    return tuple(map(np.stack, zip(*samples, strict=True)))


def held_out_batches(
    files: Sequence[Path], config: BertConfig, samples: int, batch_size: int, rank: int, ranks: int
) -> list[Batch]:
    """This rank's share of the first `samples`. None is left out, so shares may be unequal."""
    shards = (_samples_of(path, config) for path in files)
    places = ((shard, index) for shard in shards for index in range(len(shard)))
    own = list(itertools.islice(places, rank, samples, ranks))
    return [_stacked(own[start : start + batch_size], config) for start in range(0, len(own), batch_size)]


class SampleStream:
    """Endless training samples. Each epoch shuffles the shards, and then each shard within itself.

    The order depends on the seed and the files alone, so a position in it is all that a run must save.
    """

    def __init__(self, files: Sequence[Path], config: BertConfig, seed: int) -> None:
        self._config, self._shards = config, self._in_order(files, config, seed)
        self._first, self._order = 0, np.empty(0, int)  # Of the shard that is being read.

    def batch(self, positions: range) -> Batch:
        """Calls may skip positions, but not go back."""
        return _stacked(map(self._place, positions), self._config)

    def _place(self, position: int) -> tuple[ShardDataset, int]:
        while position >= self._first + len(self._order):
            self._first += len(self._order)
            self._shard, self._order = next(self._shards)
        return self._shard, int(self._order[position - self._first])

    @staticmethod
    def _in_order(
        files: Sequence[Path], config: BertConfig, seed: int
    ) -> Iterator[tuple[ShardDataset, np.ndarray]]:
        generator = np.random.RandomState(seed % 2**32)  # Unlike `Generator`, it is the same in every NumPy.
        while True:
            for number in generator.permutation(len(files)):
                shard = _samples_of(files[number], config)
                yield shard, generator.permutation(len(shard))


class Readers:
    """Processes that read a stream. A thread would hold the interpreter while kernels wait to be launched."""

    stream: SampleStream  # Set in each reader.

    def __init__(self, stream: SampleStream, count: int) -> None:
        # Forked, since a new interpreter would import the framework again.
        self._pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), self._start, (stream,))
        self._ahead = count * _BATCHES_AHEAD
        self._pool.submit(int).result()  # They start now, before there is a model to inherit.

    def batches(self, wanted: Iterator[range]) -> Iterator[Batch]:
        requests = (self._pool.submit(self._read, positions) for positions in wanted)
        waiting = collections.deque(itertools.islice(requests, self._ahead))
        while waiting:
            waiting.extend(itertools.islice(requests, 1))
            yield waiting.popleft().result()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    @staticmethod
    def _start(stream: SampleStream) -> None:
        def end_with_the_run() -> None:
            multiprocessing.parent_process().join()
            os._exit(1)

        Readers.stream = stream
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        threading.Thread(target=end_with_the_run, daemon=True).start()

    @staticmethod
    def _read(positions: range) -> Batch:
        return Readers.stream.batch(positions)
