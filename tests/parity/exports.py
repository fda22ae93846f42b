"""A small BERT, exported as users do it, and faults to plant in its layer 1 first."""

import copy
import warnings

import numpy as np
import torch
import transformers

NAMES = ("input_ids", "attention_mask", "token_type_ids")
CONFIG = {
    "vocab_size": 200,
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "intermediate_size": 160,
    "max_position_embeddings": 48,
}


def bert(kind=transformers.BertModel, attention="eager"):
    """With biases and gains that are not at their initial values, as after training."""
    torch.manual_seed(0)
    model = kind(transformers.BertConfig(**CONFIG, attn_implementation=attention)).eval()
    for parameter in model.parameters():
        parameter.data += 0.08 * torch.randn_like(parameter)
    return model


def transposed(layer):
    dense = layer.attention.output.dense
    dense.weight.data = dense.weight.data.T.contiguous()


def without_mask(layer):
    forward = layer.attention.self.forward
    layer.attention.self.forward = lambda x, *_, **__: forward(x)


FAULTS = {
    "attention-scale": lambda layer: setattr(layer.attention.self, "scaling", 1 / 8),
    "gelu-variant": lambda layer: setattr(layer.intermediate, "intermediate_act_fn", torch.nn.GELU("tanh")),
    "layernorm-eps": lambda layer: setattr(layer.output.LayerNorm, "eps", 1e-7),
    "bias-missing": lambda layer: layer.intermediate.dense.bias.data.zero_(),
    "weight-transposed": transposed,
    "mask-ignored": without_mask,
}


def planted(model, cause):
    model = copy.deepcopy(model)
    FAULTS[cause](model.base_model.encoder.layer[1])
    return model


class Called(torch.nn.Module):
    """Takes `names` by position, and returns a tuple."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *arrays):
        return self.model(**dict(zip(self.names, arrays, strict=True))).to_tuple()


def example(names=NAMES):
    mask = torch.tensor([[1] * 9, [1] * 5 + [0] * 4])
    arrays = dict(zip(NAMES, (7 * mask, mask, 0 * mask), strict=True))
    return {name: arrays[name] for name in names}


def to_onnx(model, path, names=NAMES, free=True, named=True):
    inputs = list(names) if named else [f"input.{index}" for index in range(len(names))]
    axes = {name: {0: "batch", 1: "length"} for name in inputs} if free else None
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Called(model, names).eval(),
            tuple(example(names).values()),
            path,
            input_names=inputs,
            dynamic_axes=axes,
            dynamo=False,
        )
    return path


def program(model):
    axes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    return torch.export.export(model, (), example(), dynamic_shapes=dict.fromkeys(NAMES, axes))


def to_pt2(model, path):
    torch.export.save(program(model), path)
    return path


def dynamic_int8(source, path, **options):
    from onnxruntime import quantization

    quantization.quantize_dynamic(source, path, **options)
    return path


def static_int8(source, path, op_types_to_quantize=("MatMul", "Gather"), **options):
    from onnxruntime import quantization

    class Batches(quantization.CalibrationDataReader):
        random = np.random.default_rng(0)
        lengths = iter(range(4, 40, 5))

        def get_next(self):
            if length := next(self.lengths, None):
                ids = self.random.integers(1, CONFIG["vocab_size"], (4, length))
                return dict(zip(NAMES, (ids, np.ones_like(ids), ids % 2), strict=True))

    quantization.quantize_static(
        source, path, Batches(), op_types_to_quantize=op_types_to_quantize, **options
    )
    return path


def with_constant_changed(source, path, name, change):
    import onnx

    model = onnx.load(source)
    (tensor,) = (item for item in model.graph.initializer if item.name == name)
    array = onnx.numpy_helper.to_array(tensor)
    tensor.CopyFrom(onnx.numpy_helper.from_array(np.asarray(change(array), array.dtype), name))
    onnx.save(model, path)
    return path


class Sentences(torch.nn.Module):
    """Returns only the mean over the tokens, with the padding left out or not."""

    def __init__(self, model, masked):
        super().__init__()
        self.model, self.masked = model, masked

    def forward(self, **inputs):
        hidden, mask = self.model(**inputs)[0], inputs["attention_mask"][..., None]
        mean = (hidden * mask).sum(1) / mask.sum(1).clamp(min=1) if self.masked else hidden.mean(1)
        return transformers.modeling_outputs.BaseModelOutput(mean)
