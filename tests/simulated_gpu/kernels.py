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


def _other_dims(inputs):
    return [0, *range(2, inputs.ndim)]


def _per_channel(values, inputs):
    return values.view(-1, *[1] * (inputs.ndim - 2))


def batch_norm_stats(inputs, eps):
    """This and the next four are the parts of `SyncBatchNorm`."""
    variance, mean = torch.var_mean(inputs.float(), _other_dims(inputs), correction=0)
    return mean, (variance + eps).rsqrt()


def batch_norm_gather_stats(inputs, means, invstds, running_mean, running_var, momentum, eps, counts):
    fractions = (counts / counts.sum())[:, None]
    mean = (fractions * means).sum(0)
    variance = (fractions * (invstds**-2 - eps + (means - mean) ** 2)).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance * counts.sum() / (counts.sum() - 1), momentum)
    return mean, (variance + eps).rsqrt()


def batch_norm_elemt(inputs, weight, bias, mean, invstd, eps):
    scale = invstd if weight is None else invstd * weight
    scaled = (inputs - _per_channel(mean, inputs)) * _per_channel(scale, inputs)
    return (scaled if bias is None else scaled + _per_channel(bias, inputs)).to(inputs.dtype)


def batch_norm_backward_reduce(gradient, inputs, mean, invstd, weight, *needed):
    total = gradient.float().sum(_other_dims(inputs))
    centred = (gradient * (inputs - _per_channel(mean, inputs))).sum(_other_dims(inputs))
    return total, centred, centred * invstd, total.clone()


def batch_norm_backward_elemt(gradient, inputs, mean, invstd, weight, total, centred, counts):
    scale = invstd if weight is None else invstd * weight
    slope, offset = centred * invstd**2 / counts.sum(), total / counts.sum()
    mean, scale, slope, offset = (_per_channel(values, inputs) for values in (mean, scale, slope, offset))
    return ((gradient - offset - (inputs - mean) * slope) * scale).to(inputs.dtype)


def install() -> None:
    """Register them above autograd too, which then differentiates the operators inside."""
    kernels = {
        "native_dropout": dropout,
        "_thnn_fused_lstm_cell": lstm_cell,
        "_thnn_fused_gru_cell": gru_cell,
        "batch_norm_stats": batch_norm_stats,
        "batch_norm_gather_stats_with_counts": batch_norm_gather_stats,
        "batch_norm_elemt": batch_norm_elemt,
        "batch_norm_backward_reduce": batch_norm_backward_reduce,
        "batch_norm_backward_elemt": batch_norm_backward_elemt,
    }
    for name, kernel in kernels.items():
        for key in (library.kind().upper(), f"Autograd{library.kind().upper()}"):
            _aten.impl(name, kernel, key)
