"""Small random Hugging Face models, and faults to plant in any module."""

import torch
import transformers

_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
_TEXT = _SIZES | {"vocab_size": 99, "max_position_embeddings": 80}
_RELATIVE = {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]}
_SPECIAL = {f"{name}_token_id": number for number, name in enumerate(("pad", "bos", "eos", "cls", "sep"))}
CONFIGS = {
    "deberta": _TEXT | _RELATIVE,
    "deberta-v2": _TEXT | _RELATIVE | {"position_buckets": 16, "norm_rel_ebd": "layer_norm"},
    "mobilebert": _TEXT | {"embedding_size": 16, "intra_bottleneck_size": 16, "num_feedforward_networks": 1},
    "modernbert": _TEXT | _SPECIAL | {"local_attention": 8},
    "vit": _SIZES | {"image_size": 16, "patch_size": 4},
}
WITH_SDPA = ("modernbert", "vit")


def stock(family, attention="eager", fault=None, at=None):
    """A function with no parameter that builds the model, with `fault` applied to the module `at` a path."""

    def build():
        config = transformers.AutoConfig.for_model(family, **CONFIGS[family])
        model = transformers.AutoModel.from_config(config, attn_implementation=attention)
        if fault:
            fault(model.get_submodule(at))
        return model

    return build


def _on_output(change):
    def changed(_, inputs, output):
        return (change(output[0]), *output[1:]) if isinstance(output, tuple) else change(output)

    return lambda module: module.register_forward_hook(changed)


class _ScaledGradient(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: gradient * 1.05)


scaled = _on_output(lambda x: x * 1.01)
scaled_gradient = _on_output(_ScaledGradient.apply)
scaled_when_long = _on_output(lambda x: x * (1.01 if x.shape[1] > 64 else 1))
