"""One of two ranks under torchrun."""

import os

import pretrain_pytorch as example
import pretraining
import ranks
import torch
from torch import distributed

CPU = torch.device("cpu")


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()


def gradients(model, batch):
    example.loss_of(model, [torch.from_numpy(array) for array in batch], CPU).backward()
    return [whole(parameter.grad).numpy() for parameter in model.parameters()]


def of_both_ranks(tensor):
    both = [torch.empty_like(tensor) for _ in range(2)]
    distributed.all_gather(both, tensor)
    return both


def check_fsdp_step(model):
    optimizer = example.build_optimizer(model, 1e-3)
    for group in optimizer.param_groups:
        group["weight_decay"] = 0.0  # Decay alone would change a parameter that got no gradient.
    before = {name: whole(parameter) for name, parameter in model.named_parameters()}
    optimizer.step()
    for name, parameter in model.named_parameters():
        assert 2 * parameter.to_local().numel() == parameter.numel(), f"{name} is not sharded"
        assert (whole(parameter) - before[name]).abs().max() > 5e-4, f"{name} did not change"


def check_dropout():
    encoder = example.build_model(ranks.DROPPING, CPU, 0, fsdp=False).module.encoder
    hidden = torch.linspace(-1, 1, 8 * 64).view(1, 8, 64)
    with torch.no_grad():
        assert not torch.equal(*of_both_ranks(encoder(hidden)[-1]))
        assert torch.equal(*of_both_ranks(encoder.eval()(hidden)[-1]))


def main():
    own, joined = ranks.batches(int(os.environ["RANK"]))
    expected = gradients(example.build_model(ranks.STILL, CPU, 0, fsdp=False), joined)
    distributed.init_process_group("gloo")
    for fsdp in (False, True):
        model = example.build_model(ranks.STILL, CPU, 0, fsdp)
        ranks.assert_same_gradients(gradients(model, own), expected)
    check_fsdp_step(model)
    check_dropout()
    for words in ([], ["--fsdp", "--dtype", "float16"], ranks.lamb_words("together", 2)):
        with pretraining.workspace() as folder:
            example.train(example.parse_options(["--steps", "2", "--batch-size", "4", *words]), CPU, folder)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
