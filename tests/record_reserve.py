"""Record real reserve spaces on a GPU: python -m tests.record_reserve [FOLDER] [--stand-in]"""

import argparse
import sys
from contextlib import nullcontext
from itertools import product
from pathlib import Path

import torch

from .cases import Case
from .fake_cudnn import FakeCudnn

FOLDER = Path(__file__).parent / "data" / "reserve"
DTYPES = ("float16", "bfloat16", "float32", "float64")
#: torch picks cuDNN's persistent algorithm up to 192 units forward and 128 backward. So these reach
#: the persistent one, one for each pass, and the standard one.
HIDDEN = (8, 160, 256)


def record(dtype, form, both, device, hidden=8):
    """Run one stock layer, and keep its inputs and its buffer before and after backward."""
    case = rebuild({"dtype": dtype, "form": form, "both": both, "hidden": hidden}, device)
    buffers = []

    def keep(module, args, output):
        rows = output[0] if isinstance(output[0], torch.Tensor) else output[0].data
        buffers.append(rows.grad_fn._saved_result3)

    with case.layer.register_forward_hook(keep):
        loss = case.loss(*case.forward())
    before = buffers[0].to("cpu", copy=True)
    loss.backward()
    return {
        "dtype": dtype,
        "form": form,
        "both": both,
        "hidden": hidden,
        "inputs": [tensor.cpu() for tensor in (case.x, *case.initial)],
        "before": before,
        "after": buffers[0].cpu(),
        "cudnn": torch.backends.cudnn.version(),
    }


def rebuild(recording, device="cpu"):
    """Return the case behind a recording."""
    case = Case("gru", 0, batch=3, form=recording["form"])
    case.layer = torch.nn.GRU(3, hidden := recording["hidden"], bidirectional=recording["both"])
    for place, p in enumerate(case.layer.parameters()):  # Whole numbers repeat on any machine.
        codes = (torch.arange(p.numel()) + place) ** 2 % 251 - 125
        p.data = (codes / 1024 * (16 if hidden == 8 else 1) / 2).view_as(p)
    case.x, case.initial = torch.randn(4, 3, 3), [torch.randn(1 + recording["both"], 3, hidden)]
    case.lengths = torch.tensor([4, 4, 4] if case.form == "padded" else [2, 4, 1])
    case.given_state, case.loss_on = True, "both"
    if "inputs" in recording:
        case.x, *case.initial = recording["inputs"]
    return case.to(device, getattr(torch, recording["dtype"]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=FOLDER)
    parser.add_argument("--stand-in", action="store_true", help="rehearse on the CPU")
    args = parser.parse_args()
    if not (args.stand_in or torch.cuda.is_available()):
        sys.exit("recording needs a GPU")
    args.folder.mkdir(parents=True, exist_ok=True)
    for dtype, hidden in product(DTYPES, HIDDEN):
        for form, both in (("padded", False), ("unsorted", True)):
            with FakeCudnn() if args.stand_in else nullcontext():
                recording = record(dtype, form, both, "cpu" if args.stand_in else "cuda", hidden)
            torch.save(recording, args.folder / f"{dtype}-{form}-{hidden}.pt")
