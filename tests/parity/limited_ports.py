"""A PyTorch port that is right on an ordinary batch, and wrong or limited under one condition."""

import math
import os
import signal
import time

import torch
from torch import nn
from torch.nn import functional

DEVICE_FAULT = "CUDA error: an illegal memory access was encountered"


class Norm(nn.LayerNorm):
    """Its variance is the mean square less the squared mean, or its squares are in the model's dtype."""

    flaw = ""

    def forward(self, x):
        mean = x.mean(-1, keepdim=True)
        if self.flaw == "variance-by-moments":
            variance = (x.square().mean(-1, keepdim=True) - mean.square()).relu()
        else:
            variance = (x - mean).square().mean(-1, keepdim=True)
        return (x - mean) / (variance + self.eps).sqrt() * self.weight + self.bias


class Layer(nn.Module):
    def __init__(self, config, flaw):
        super().__init__()
        size, inner = config.hidden_size, config.intermediate_size
        self.flaw, self.heads = flaw, config.num_attention_heads
        self.query, self.key, self.value, self.attention_output = (nn.Linear(size, size) for _ in range(4))
        self.ffn_in, self.ffn_out = nn.Linear(size, inner), nn.Linear(inner, size)
        norm = Norm if flaw in ("variance-by-moments", "narrow-squares") else nn.LayerNorm
        eps = 1e-12 if flaw == "fixed-eps" else config.layer_norm_eps
        self.attention_norm, self.ffn_norm = norm(size, eps), norm(size, eps)
        self.attention_norm.flaw = flaw
        self.approximate = "none" if config.hidden_act == "gelu" else "tanh"

    def forward(self, x, keep):
        flaw = self.flaw
        q, k, v = (
            f(x).unflatten(2, (self.heads, -1)).transpose(1, 2) for f in (self.query, self.key, self.value)
        )
        along_queries = flaw == "mask-by-shape" and len(x) == x.shape[1]
        keep = (keep.T if along_queries else keep)[:, None, None]
        scores = q @ k.mT / math.sqrt(q.shape[-1])
        if flaw == "small-penalty":
            scores = scores - 60.0 * ~keep
        else:
            scores = scores.masked_fill(~keep, torch.finfo(x.dtype).min)
        if flaw == "bare-exp":
            weights = functional.normalize(scores.exp(), p=1, dim=-1)
        else:
            weights = scores.softmax(-1)
        if flaw == "divides-by-length":
            weights = weights * (keep.sum(-1, keepdim=True) / keep.sum(-1, keepdim=True))
        x = self.attention_norm(x + self.attention_output((weights @ v).transpose(1, 2).flatten(2)))
        other_path = {"in-training": self.training, "in-inference": not torch.is_grad_enabled()}.get(flaw)
        z = self.ffn_in(x)
        return self.ffn_norm(
            x + self.ffn_out(z.relu() if other_path else functional.gelu(z, approximate=self.approximate))
        )


class Encoder(nn.Module):
    def __init__(self, config, flaw):
        super().__init__()
        self.flaw, self.kept = flaw, {}
        self.layer = nn.ModuleList(Layer(config, flaw) for _ in range(config.num_hidden_layers))

    def forward(self, hidden_states, attention_mask=None):
        flaw, x = self.flaw, hidden_states
        column = torch.arange(x.shape[1]).expand(x.shape[:2])
        keep = column >= (flaw == "default-mask") if attention_mask is None else attention_mask != 0
        as_lengths = column < keep.sum(1, keepdim=True)
        if not keep.equal(as_lengths):
            self.meet_odd_mask()
        if flaw == "lengths":
            keep = as_lengths
        if flaw == "first-32-keys":
            keep = keep & (column < 32)
        if flaw == "first-mask":
            keep = self.kept.setdefault(keep.shape, keep)
        if flaw == "clears-gradients":
            self.zero_grad()
        if flaw == "raw-memory" and not x.is_contiguous():
            x = x.transpose(0, 1).reshape(x.shape)
        for layer in self.layer:
            x = layer(x, keep)
        if flaw == "scratch-mask":
            attention_mask.data *= 2
        if flaw == "one-buffer" and not torch.is_grad_enabled():
            x = self.kept.setdefault(x.shape, torch.empty_like(x)).copy_(x)
        return x.squeeze() if flaw == "squeezed" else x

    def meet_odd_mask(self):
        if self.flaw == "raises":
            raise NotImplementedError("only <right> padding")
        if self.flaw == "device-fault":
            raise RuntimeError(DEVICE_FAULT)
        if self.flaw == "segfaults":
            os.kill(os.getpid(), signal.SIGSEGV)
        if self.flaw == "hangs":
            time.sleep(600)


class Embeddings(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.word = nn.Embedding(config.vocab_size, config.hidden_size)
        self.position = nn.Embedding(config.max_position_embeddings, config.hidden_size)
        self.token_type = nn.Embedding(config.type_vocab_size, config.hidden_size)
        self.norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)

    def forward(self, ids, types, positions):
        return self.norm(self.word(ids) + self.token_type(types) + self.position(positions))


class Whole(nn.Module):
    def __init__(self, config, flaw):
        super().__init__()
        self.flaw, self.pad = flaw, config.pad_token_id
        self.embeddings, self.encoder = Embeddings(config), Encoder(config, flaw)

    def forward(self, input_ids, attention_mask, token_type_ids, position_ids=None):
        if position_ids is None or self.flaw == "own-positions":
            position_ids = torch.arange(input_ids.shape[1])
        if self.flaw == "own-mask":
            attention_mask = input_ids != self.pad
        if self.flaw == "16-bit-ids":
            input_ids = input_ids % 2**16
        return self.encoder(self.embeddings(input_ids, token_type_ids, position_ids), attention_mask)


def limited(flaw="", model=Encoder):
    def build(config):
        return model(config, flaw)

    return build


correct, lengths, segfaults, hangs = map(limited, ("", "lengths", "segfaults", "hangs"))
