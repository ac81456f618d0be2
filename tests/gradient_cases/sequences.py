"""Recurrent layers, the standard attention and rotary embeddings."""

import numpy as np
import torch
from torch.nn import functional as F
from torch.nn.utils import rnn

from gradient_cases.case import Case, row

HIDDEN = 3
POSITIONS = np.array([[0, 1, 1], [4, 1, 2]])
GATES = {"RNN": [0], "GRU": [1, 0, 2], "LSTM": [0, 2, 3, 1]}  # where ONNX keeps each of PyTorch's


def joined(outputs):
    return outputs[0].op.Concat(*(each.reshape(-1) for each in outputs), axis=0)


def recurrent(op, ways, lengths, **attrs):
    """Every output of a layer that is given every input that PyTorch has."""
    rows, states = len(GATES[op]) * HIDDEN, 1 + (op == "LSTM")

    def build(x, w, r, bias, *first):
        options = {"hidden_size": HIDDEN, "direction": ["forward", "bidirectional"][ways - 1], "outputs": 1 + states}
        return joined(getattr(x.op, op)(x, w, r, bias, np.array(lengths, np.int32), *first, **options, **attrs))

    def oracle(x, w, r, bias, *first):
        layer = getattr(torch.nn, op)(2, HIDDEN, bidirectional=ways == 2).double()
        parts = [part for way in range(ways) for part in (w[way], r[way], *bias[way].chunk(2))]
        ordered = [part.unflatten(0, (-1, HIDDEN))[GATES[op]].flatten(0, 1) for part in parts]
        weights = dict(zip(layer.state_dict(), ordered, strict=True))
        arguments = rnn.pack_padded_sequence(x, lengths), first if states == 2 else first[0]
        packed, last = torch.func.functional_call(layer, weights, arguments)
        every = rnn.pad_packed_sequence(packed)[0].unflatten(2, (ways, HIDDEN)).swapaxes(1, 2)
        return torch.cat([each.flatten() for each in (every, *last)])

    shapes = [(max(lengths), len(lengths), 2), (ways, rows, 2), (ways, rows, HIDDEN), (ways, 2 * rows)]
    return Case(f"{op} in {ways} directions", shapes + [(ways, len(lengths), HIDDEN)] * states, oracle, build)


def with_peepholes(x, w, r, peepholes):
    return x.op.LSTM(x, w, r, None, None, None, None, peepholes, hidden_size=2)


def with_past(q, k, v, past_k, past_v):
    return joined(q.op.Attention(q, k, v, None, past_k, past_v, is_causal=1, outputs=3))


def rotated_halves(x, cos, sin):
    turned = torch.complex(*x.chunk(2, -1)) * torch.complex(cos, sin)[POSITIONS][:, None]
    return torch.cat([turned.real, turned.imag], -1)


def rotated_pairs(x, cos, sin):
    x = x.unflatten(-1, (2, 6))
    turned = torch.complex(x[..., 0:4:2], x[..., 1:4:2]) * torch.complex(cos, sin)[:, :, None]
    return torch.cat([torch.view_as_real(turned).flatten(3), x[..., 4:]], -1).flatten(2)


CASES = [
    recurrent("RNN", 2, [3, 1]),
    recurrent("GRU", 2, [3, 2], linear_before_reset=1),
    recurrent("LSTM", 2, [3, 2]),
    recurrent("LSTM", 1, [1]),
    row("GRU", [(3, 2, 2), (1, 6, 2), (1, 6, 2), (1, 12)], hidden_size=2),
    Case("LSTM with peepholes", [(3, 2, 2), (1, 8, 2), (1, 8, 2), (1, 6)], build=with_peepholes),
    row("Attention", [(2, 2, 3, 4), (2, 2, 2, 4), (2, 2, 2, 3), (3, 2)], softcap=1.5),
    row("Attention", [(1, 3, 8), (1, 3, 4), (1, 3, 4)], q_num_heads=4, kv_num_heads=2, is_causal=1, scale=0.25),
    row(
        "Attention",
        [(1, 1, 3, 2)] * 3,
        np.tri(3, k=-1, dtype=bool),
        oracle=lambda *inputs: F.scaled_dot_product_attention(*inputs, torch.ones(3, 3).tril(-1).bool()),
    ),
    Case("Attention with a past", [(1, 2, 2, 4)] * 3 + [(1, 2, 3, 4)] * 2, build=with_past),
    row("RotaryEmbedding", [(2, 2, 3, 4), (5, 2), (5, 2)], POSITIONS, oracle=rotated_halves),
    row(
        "RotaryEmbedding",
        [(1, 3, 12), (1, 3, 2), (1, 3, 2)],
        oracle=rotated_pairs,
        num_heads=2,
        interleaved=1,
        rotary_embedding_dim=4,
    ),
]
