"""Fused operators that torch chooses only on a GPU, written out as the CPU computes them."""

import torch

from . import library

_aten = torch.library.Library("aten", "IMPL")  # Its kernels last as long as it does.


def dropout(inputs, p, train):
    """The same draws and the same rounding as `dropout` on the CPU."""
    kept = torch.empty_like(inputs).bernoulli_(1 - p)
    return inputs * (kept / (1 - p)), kept.bool()


def _with_bias(gates, bias):
    return gates if bias is None else gates + bias


def lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    """The hidden state, the cell state, and a workspace that only the fused backward pass would read."""
    gates = _with_bias(input_gates, input_bias) + _with_bias(hidden_gates, hidden_bias)
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, dim=1)
    cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell, gates.detach()


def gru_cell(input_gates, hidden_gates, hidden, input_bias=None, hidden_bias=None):
    """The hidden state, and a workspace likewise."""
    input_reset, input_update, input_new = _with_bias(input_gates, input_bias).chunk(3, dim=1)
    hidden_reset, hidden_update, hidden_new = _with_bias(hidden_gates, hidden_bias).chunk(3, dim=1)
    reset, update = (input_reset + hidden_reset).sigmoid(), (input_update + hidden_update).sigmoid()
    new = (input_new + reset * hidden_new).tanh()
    return (hidden - new) * update + new, input_gates.detach()


def install() -> None:
    """Register them above autograd too, which then differentiates the operators inside."""
    kernels = {
        "native_dropout": dropout,
        "_thnn_fused_lstm_cell": lstm_cell,
        "_thnn_fused_gru_cell": gru_cell,
    }
    for name, kernel in kernels.items():
        for key in (library.kind().upper(), f"Autograd{library.kind().upper()}"):
            _aten.impl(name, kernel, key)
