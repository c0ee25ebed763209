"""Record small real reserve spaces on a GPU: python -m tests.record_reserve [FOLDER]."""

import sys
from pathlib import Path

import torch

from .cases import Case

FOLDER = Path(__file__).parent / "data" / "reserve"
DTYPES = ("float16", "bfloat16", "float32", "float64")


def record(dtype, form, both, device):
    """Run one stock layer, and keep its inputs and its buffer before and after backward."""
    case = rebuild({"dtype": dtype, "form": form, "both": both}, device)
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
        "weights": {name: value.cpu() for name, value in case.layer.state_dict().items()},
        "inputs": [tensor.cpu() for tensor in (case.x, *case.initial)],
        "before": before,
        "after": buffers[0].cpu(),
        "cudnn": torch.backends.cudnn.version(),
    }


def rebuild(recording, device="cpu"):
    """Return the case behind a recording."""
    case = Case("gru", 0, batch=3, form=recording["form"])
    case.layer = torch.nn.GRU(3, 8, bidirectional=recording["both"])
    case.x, case.initial = torch.randn(4, 3, 3), [torch.randn(1 + recording["both"], 3, 8)]
    case.lengths = torch.tensor([4, 4, 4] if case.form == "padded" else [2, 4, 1])
    case.given_state, case.loss_on = True, "both"
    if "weights" in recording:
        case.layer.double().load_state_dict(recording["weights"])
        case.x, *case.initial = recording["inputs"]
    return case.to(device, getattr(torch, recording["dtype"]))


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("recording needs a GPU")
    folder = Path(sys.argv[1]) if sys.argv[1:] else FOLDER
    folder.mkdir(parents=True, exist_ok=True)
    for dtype in DTYPES:
        for form, both in (("padded", False), ("unsorted", True)):
            torch.save(record(dtype, form, both, "cuda"), folder / f"{dtype}-{form}.pt")
