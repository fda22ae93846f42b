"""Save one of each model whole, with a call and its results. Run it under a release, into a new folder:

python tests/released/save_models.py tests/released/0.1.0
"""

import pickle
import sys
from pathlib import Path

import torch
import transformers

from bert_parity.encoders import paddle as for_paddle
from bert_parity.encoders import pytorch as for_torch
from bert_parity.encoders.pytorch import decoder
from bert_parity.fixtures import BertConfig

SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 16,
    "initializer_range": 0.3,
}

torch.manual_seed(0)
HIDDEN, IDS = torch.randn(2, 5, 16), torch.randint(3, 12, (2, 5))
MASK = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
TIME_FIRST = HIDDEN.transpose(0, 1).contiguous()


def torch_calls():
    """Each model's name, the model, its arguments and its keywords."""
    yield "encoder", for_torch.BertEncoder(BertConfig(**SIZES)), (HIDDEN, MASK, False), {}
    flagged = BertConfig(**SIZES, unpad=True, unpad_fmha=True, fused_bias_fc=True)
    yield "encoder-with-flags", for_torch.BertEncoder(flagged), (HIDDEN, MASK, False), {}
    yield "layer", for_torch.BertLayer(BertConfig(**SIZES)), (HIDDEN, (MASK[:, None, None] - 1) * 1e4), {}

    padding = {"key_padding_mask": MASK == 0, "is_training": False}
    attention = for_torch.SelfMultiheadAttn(16, 2, bias=True, include_norm_add=True)
    yield "self-attention", attention, (TIME_FIRST,) * 3, padding
    attention = for_torch.EncdecMultiheadAttn(16, 2, impl="default")
    yield "encdec-attention", attention, (TIME_FIRST, *(2 * TIME_FIRST,) * 2), padding

    weights, step, lengths = decoder.DecoderWeights(1, 16), HIDDEN[:, :1].clone(), MASK.sum(1).int()
    caches = decoder.init_op_cache(1, 2, 1, 5, 16, is_fp16=False, device="cpu")
    yield "decoder", decoder.CustomDecoder(1, 2, 8, weights, False), (step, HIDDEN, lengths, *caches), {}
    arguments = step, HIDDEN, (MASK == 0)[:, None], decoder.init_onmt_cache(1, HIDDEN), 0
    yield "onmt-decoder", decoder.ONMTDecoder(1, 2, 8, weights), arguments, {}

    for name, kind, compute_padding in (
        ("bert", transformers.BertForSequenceClassification, False),
        ("roberta", transformers.RobertaModel, True),
        ("xlm-roberta", transformers.XLMRobertaModel, False),
    ):
        stock = kind(kind.config_class(**SIZES, vocab_size=12, max_position_embeddings=8))
        fused = for_torch.fuse_hugging_face(stock, compute_padding=compute_padding)
        yield f"fused-{name}", fused, (IDS, MASK), {}


def save_torch(folder):
    for name, model, arguments, keywords in torch_calls():
        fresh = pickle.loads(pickle.dumps(arguments))  # A decoder changes its caches.
        result = model.eval()(*fresh, **keywords)
        output, gradient = result if torch.is_tensor(result) else result[0], None
        if output.requires_grad:
            (gradient,) = torch.autograd.grad(output.sin().sum(), next(model.parameters()))
        torch.save((model, arguments, keywords, output.detach(), gradient), folder / f"{name}.pt")
        if name == "encoder":
            program = torch.export.export(model, arguments)
            for node in program.graph.nodes:
                node.meta.pop("stack_trace", None)  # It holds the paths of whoever runs this.
            torch.export.save(program, folder / "encoder.pt2")


def save_paddle(folder):
    import paddle

    paddle.seed(0)
    for name, model, arrays, keywords in (
        ("encoder", for_paddle.BertEncoder(BertConfig(**SIZES)), (HIDDEN, MASK), {}),
        ("self-attention", for_paddle.SelfMultiheadAttn(16, 2), (TIME_FIRST,) * 3, {"is_training": False}),
    ):
        model.eval()
        arrays = [array.numpy() for array in arrays]
        output = model(*map(paddle.to_tensor, arrays), **keywords)[0].numpy()
        # `paddle.save` takes no whole layer, but `pickle` does.
        (folder / f"paddle-{name}.pickle").write_bytes(pickle.dumps((model, arrays, keywords, output)))


if __name__ == "__main__":
    destination = Path(sys.argv[1])
    destination.mkdir()
    save_torch(destination)
    save_paddle(destination)
