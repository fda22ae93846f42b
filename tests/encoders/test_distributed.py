"""Two processes on loopback give the gradients of one process on the joined batch.

Each test runs this file as a script, once for each rank.
"""

import os
import socket
import subprocess
import sys

import numpy as np
import pytest

from bert_parity.fixtures.model.config import BertConfig

CONFIG = BertConfig(50, 64, 2, 2, 96, "gelu", 0.0, 0.0, initializer_range=0.15)
HIDDEN, GRADIENT = np.random.default_rng(0).standard_normal((2, 4, 7, 64), np.float32)
MASK = (np.arange(7) < np.array([[7], [2], [5], [0]])).astype(np.int32)


def assert_close(actual, expected):
    assert np.abs(actual - expected).max() < 2e-5 * np.abs(expected).max()


def pytorch_rank(rank, store):
    import torch
    from torch.distributed import fsdp
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

    from bert_parity.encoders.pytorch import BertEncoder, BertLayer

    def fully_sharded(encoder):
        mesh = torch.distributed.init_device_mesh("cpu", (2,))
        for module in (*encoder.layer, encoder):
            fsdp.fully_shard(module, mesh=mesh)
        return encoder

    def flat_sharded(encoder, **options):
        policy = fsdp.wrap.ModuleWrapPolicy([BertLayer])
        return fsdp.FullyShardedDataParallel(
            encoder, auto_wrap_policy=policy, device_id=torch.device("cpu"), **options
        )

    def trained(wrap, rows, scale):
        torch.manual_seed(0)
        model = wrap(BertEncoder(CONFIG))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        hidden, mask, gradient = (torch.from_numpy(array[rows]) for array in (HIDDEN, MASK, GRADIENT))
        for recompute in (False, True):
            optimizer.zero_grad()
            (model(hidden, mask, False, recompute)[-1] * gradient * scale).sum().backward()
            optimizer.step()
        return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))

    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    start, expected = (trained(lambda encoder: encoder, slice(None), scale) for scale in (0.0, 0.5))
    for wrap in (
        torch.nn.parallel.DistributedDataParallel,
        fully_sharded,
        flat_sharded,
        lambda encoder: flat_sharded(encoder, use_orig_params=True),
    ):
        found = trained(wrap, slice(2 * rank, 2 * rank + 2), 1.0)
        for name, value in expected.items():
            assert_close((found[name] - start[name]).numpy(), (value - start[name]).numpy())
    torch.distributed.destroy_process_group()


def paddle_rank(rank, _):
    import paddle

    from bert_parity.encoders.paddle import BertEncoder

    def gradients(wrap, rows, scale):
        paddle.seed(0)
        encoder = BertEncoder(CONFIG)
        encoder.layers[0].output.dense.bias.stop_gradient = True
        model = wrap(encoder)
        hidden, mask, gradient = (paddle.to_tensor(array[rows]) for array in (HIDDEN, MASK, GRADIENT))
        (model(hidden, mask)[-1] * gradient * scale).sum().backward()
        return [parameter.grad.numpy() for parameter in encoder.parameters() if not parameter.stop_gradient]

    paddle.set_device("cpu")
    paddle.distributed.init_parallel_env()
    found = gradients(paddle.DataParallel, slice(2 * rank, 2 * rank + 2), 1.0)
    for actual, expected in zip(found, gradients(lambda encoder: encoder, slice(None), 0.5), strict=True):
        assert_close(actual, expected)
    paddle.distributed.barrier()


def run_ranks(name, folder, environment):
    ranks = []
    try:
        for rank in range(2):
            variables = os.environ | {
                "OMP_NUM_THREADS": "1",
                "GLOO_SOCKET_IFNAME": "lo",
                "CUDA_VISIBLE_DEVICES": "",
            }
            with (folder / f"{rank}.log").open("w") as log:
                command = [sys.executable, "-P", __file__, name, str(rank), str(folder / "store")]
                ranks.append(
                    subprocess.Popen(command, env=variables | environment(rank), stdout=log, stderr=log)
                )
        for rank, process in enumerate(ranks):
            assert process.wait(timeout=180) == 0, (folder / f"{rank}.log").read_text()
    finally:
        for process in ranks:
            process.kill()


def test_ddp_and_fsdp(tmp_path):
    pytest.importorskip("torch")
    run_ranks("pytorch_rank", tmp_path, lambda rank: {})


@pytest.mark.paddle
def test_paddle_data_parallel(tmp_path):
    pytest.importorskip("paddle")
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        endpoints = [f"127.0.0.1:{server.getsockname()[1]}" for server in (first, second)]
    shared = {"PADDLE_TRAINERS_NUM": "2", "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints)}
    shared |= {"PADDLE_DISTRI_BACKEND": "gloo", "PADDLE_MASTER": endpoints[0]}
    run_ranks(
        "paddle_rank",
        tmp_path,
        lambda rank: shared | {"PADDLE_TRAINER_ID": str(rank), "PADDLE_CURRENT_ENDPOINT": endpoints[rank]},
    )


if __name__ == "__main__":
    globals()[sys.argv[1]](int(sys.argv[2]), sys.argv[3])
