"""A stand-in for cuDNN's GRU on the CPU, with the reserve space that docs/capture.md describes."""

from types import SimpleNamespace
from unittest import mock

import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from torch.overrides import TorchFunctionMode

from kfac_gru._capture import fused

from .oracle import Tape, unroll


def as_bytes(slots, inner=None):
    parts = [slots] if inner is None else [inner, slots]
    tail = torch.full((48,), 0xFF, dtype=torch.uint8)
    return torch.cat([*(part.contiguous().flatten().view(torch.uint8) for part in parts), tail])


def _run(x, sizes, h0, weights):
    """Unroll one layer in float64; return its leaves, its outputs and its tape."""
    leaves = [t.detach().double().requires_grad_() for t in (x, h0, *weights)]
    x, h0, *weights = leaves
    layer = torch.nn.GRU(
        x.shape[-1],
        h0.shape[2],
        bias=len(weights) == 4 * len(h0),
        bidirectional=len(h0) == 2,
        device="meta",
    )
    layer._parameters.update(zip(layer._flat_weights_names, weights, strict=True))
    lengths = torch.full((h0.shape[1],), len(x))
    if sizes is not None:
        x, lengths = pad_packed_sequence(PackedSequence(x, sizes))
    tape = Tape()
    y, (h_n,) = unroll(layer, x, lengths, [h0], tape)
    y = y if sizes is None else pack_padded_sequence(y, lengths).data
    return SimpleNamespace(leaves=leaves, outputs=(y, h_n), tape=tape, directions=len(h0))


def _slots(run, backward):
    """Lay out [directions, rows, 6, hidden], time-major in either direction."""
    layout = []
    for site, order in (("l0", 1), ("l0_reverse", -1))[: run.directions]:
        value = {}
        for name in ("Wr", "Wi", "Wh", "Rr", "Ri", "Rh"):
            steps = run.tape.products[f"{site}.{name}"][::order]
            value[name] = torch.cat([(o.grad if backward else o)[live] for _, o, live in steps])
        slots = list(value.values())
        if not backward:
            unknown = torch.full_like(slots[0], torch.nan)
            r, i = ((value["W" + gate] + value["R" + gate]).sigmoid() for gate in "ri")
            slots = [r, i, unknown, value["Rh"], unknown, unknown]
        layout.append(torch.stack(slots, 1))
    return torch.stack(layout).detach()


class CudnnRnn(torch.autograd.Function):
    @staticmethod
    def forward(ctx, fill, sizes, x, h0, *weights):
        ctx.fill, ctx.inputs = fill, (x, sizes, h0, weights)
        with torch.enable_grad():
            run = _run(*ctx.inputs)
        ctx._saved_result3 = fill(_slots(run, False).to(x.dtype), False).clone()
        return tuple(output.detach().to(x.dtype) for output in run.outputs)

    @staticmethod
    def backward(ctx, *grads):
        keep_graph = torch._C._autograd._get_current_graph_task_keep_graph()
        with torch.enable_grad():
            run = _run(*ctx.inputs)
        torch.autograd.backward(run.outputs, [grad.double() for grad in grads])
        if not keep_graph:
            ctx._saved_result3.copy_(ctx.fill(_slots(run, True).to(grads[0].dtype), True))
            del ctx._saved_result3
        return None, None, *(leaf.grad for leaf in run.leaves)


class FakeCudnn(TorchFunctionMode):
    """Runs single-layer GRU calls. fill(slots, after_backward) gives the reserve space's bytes."""

    def __init__(self, fill=lambda slots, after_backward: as_bytes(slots)):
        super().__init__()
        self.fill = fill

    def __enter__(self):
        self.no_kernels = mock.patch.object(fused, "fits", return_value=False)  # As on a GPU.
        self.no_kernels.start()
        return super().__enter__()

    def __exit__(self, *error):
        self.no_kernels.stop()
        return super().__exit__(*error)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is not torch.gru:
            return func(*args, **(kwargs or {}))
        packed = isinstance(args[3], list)
        x, sizes, h0, weights, _, layers = args[:6] if packed else (args[0], None, *args[1:5])
        if layers > 1 or (not packed and args[-1]):
            return func(*args)
        return CudnnRnn.apply(self.fill, sizes, x, h0, *weights)
