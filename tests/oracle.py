"""Recurrent layers unrolled step by step under autograd. Nothing here uses the package's code."""

from collections import defaultdict

import torch
from torch.nn import functional as F


class Tape:
    """Remembers the input and output of every product, so that autograd gives each row's g."""

    def __init__(self):
        self.products = defaultdict(list)

    def apply(self, name, a, weight, bias, live):
        out = F.linear(a, weight, bias)
        out.retain_grad()
        a = a.detach() if bias is None else F.pad(a.detach(), (0, 1), value=1.0)
        self.products[name].append((a, out, live))
        return out

    def rows(self, name):
        products = self.products[name]
        grads = [torch.zeros_like(o) if o.grad is None else o.grad for _, o, _ in products]
        a = torch.cat([a[live] for a, _, live in products])
        return a, torch.cat([g[live] for g, (_, _, live) in zip(grads, products, strict=True)])

    def factors(self):
        rows = {name: self.rows(name) for name in self.products}
        return {name: (a.T @ a / len(a), g.T @ g * len(g)) for name, (a, g) in rows.items()}


def activation(name, config=None):
    return {
        "sigmoid": torch.sigmoid,
        "tanh": torch.tanh,
        "relu": torch.relu,
        "none": lambda x: x,
        "leaky_relu": lambda x: torch.where(x > 0, x, x * config.leaky_relu_slope),
        "hard_sigmoid": lambda x: (x * config.hard_sigmoid_slope + 0.5).clamp(0, 1),
    }[name]


def gru_step(product, x, state, config):
    (h,) = state
    reset, update, new = (
        activation(getattr(config, f"{gate}_activation", usual), config)
        for gate, usual in (("reset", "sigmoid"), ("update", "sigmoid"), ("new", "tanh"))
    )
    r = reset(product("Wr", x) + product("Rr", h))
    i = update(product("Wi", x) + product("Ri", h))
    if getattr(config, "reset_after", True):
        n = new(product("Wh", x) + r * product("Rh", h))
    else:
        n = new(product("Wh", x) + product("Rh", r * h))
    return [i * n + (1 - i) * h if getattr(config, "flip_z", False) else (1 - i) * n + i * h]


def lstm_step(product, x, state, config):
    h, c = state
    i, f, g, o = (product("W" + gate, x) + product("R" + gate, h) for gate in "ifgo")
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return [product("P", o.sigmoid() * c.tanh()), c]


def rnn_step(product, x, state, config):
    name = getattr(config, "activation", None) or config.nonlinearity
    return [activation(name, config)(product("W", x) + product("R", state[0]))]


def _equations(module, config):
    if isinstance(module, torch.nn.LSTM | torch.nn.LSTMCell):
        return lstm_step, "ifgo"
    if isinstance(module, torch.nn.GRU | torch.nn.GRUCell):
        return gru_step, "irh" if getattr(config, "gate_order", "") == "update_first" else "rih"
    return rnn_step, [""]


def _product(module, tape, site, suffix, gates, live):
    def product(name, a):
        side = {"W": "ih", "R": "hh", "P": "hr"}[name[0]]
        weight, bias = (getattr(module, f"{k}_{side}{suffix}", None) for k in ("weight", "bias"))
        if name != "P":
            place = list(gates).index(name[1:])
            weight, bias = (t if t is None else t.chunk(len(gates))[place] for t in (weight, bias))
        if weight is None:
            return a if bias is None else a + bias
        return tape.apply(f"{site}.{name}", a, weight, bias, live)

    return product


def unroll(module, x, lengths, initial, tape, masks=(), through_time=True):
    """Run padded x [steps, batch, width]; return the padded outputs and the final states."""
    config = getattr(module, "config", module)
    step, gates = _equations(module, config)
    both = getattr(module, "bidirectional", False)
    direction = getattr(config, "direction", "concat" if both else "forward")
    finals = []
    for layer in range(getattr(module, "num_layers", 1)):
        if layer and masks:
            x = x * masks[layer - 1]
        outputs = []
        for reverse in {"forward": [False], "reverse": [True]}.get(direction, [False, True]):
            site = f"l{layer}" + "_reverse" * reverse
            suffix = f"_{site}" if isinstance(module, torch.nn.RNNBase) else ""
            state, ys = [s[len(finals)] for s in initial], [None] * len(x)
            for t in reversed(range(len(x))) if reverse else range(len(x)):
                live = t < lengths
                product = _product(module, tape, site, suffix, gates, live)
                before = state if through_time else [s.detach() for s in state]
                new = step(product, x[t], before, config)
                state = [torch.where(live[:, None], n, s) for n, s in zip(new, state, strict=True)]
                ys[t] = state[0] * live[:, None]
            outputs.append(torch.stack(ys))
            finals.append(state)
        x = sum(outputs) if direction == "sum" else torch.cat(outputs, 2)
    return x, [torch.stack(states) for states in zip(*finals, strict=True)]
