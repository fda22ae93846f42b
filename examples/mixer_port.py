"""A gated convolutional text model in PyTorch, and its Paddle port under other names, with one mistake.

bert-parity check --reference examples/mixer_port.py:original --target examples/mixer_port.py:ported

Each function imports its own framework, since the two run in different processes.
"""

WORDS, WIDTH, DEPTH = 100, 32, 2


def original():
    from torch import nn

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.LayerNorm(WIDTH)
            self.mix = nn.Conv1d(WIDTH, 2 * WIDTH, 3, padding=1)
            self.gate = nn.GLU(dim=1)
            self.project = nn.Linear(WIDTH, WIDTH)

        def forward(self, x, keep):
            mixed = self.gate(self.mix((self.norm(x) * keep).transpose(1, 2)))
            return x + self.project(mixed.transpose(1, 2))

    class Mixer(nn.Module):
        def __init__(self):
            super().__init__()
            self.words = nn.Embedding(WORDS, WIDTH)
            self.blocks = nn.ModuleList(Block() for _ in range(DEPTH))

        def forward(self, input_ids, attention_mask):
            x = self.words(input_ids)
            for block in self.blocks:
                x = block(x, attention_mask.unsqueeze(-1))
            return x

    return Mixer()


def ported():
    """Its gate has the two halves the wrong way round."""
    return _in_paddle(swapped=True)


def mended():
    return _in_paddle(swapped=False)


def _in_paddle(swapped):
    from paddle import nn

    class Gate(nn.Layer):
        def forward(self, x):
            value, gate = x.chunk(2, axis=1)[:: -1 if swapped else 1]
            return value * nn.functional.sigmoid(gate)

    class Block(nn.Layer):
        def __init__(self):
            super().__init__()
            self.ln = nn.LayerNorm(WIDTH)
            self.conv = nn.Conv1D(WIDTH, 2 * WIDTH, 3, padding=1)
            self.glu = Gate()
            self.out = nn.Linear(WIDTH, WIDTH)

        def forward(self, x, keep):
            mixed = self.glu(self.conv((self.ln(x) * keep).transpose([0, 2, 1])))
            return x + self.out(mixed.transpose([0, 2, 1]))

    class Mixer(nn.Layer):
        def __init__(self):
            super().__init__()
            self.embedding = nn.Embedding(WORDS, WIDTH)
            self.layers = nn.LayerList([Block() for _ in range(DEPTH)])

        def forward(self, input_ids, attention_mask):
            x = self.embedding(input_ids)
            for layer in self.layers:
                x = layer(x, attention_mask.unsqueeze(-1).astype(x.dtype))
            return x

    return Mixer()
