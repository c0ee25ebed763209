"""Truncated backpropagation with mixed precision. Run it again with more --steps to resume."""

import argparse
from pathlib import Path

import torch
from characters import CharacterModel, load_text

from kfac_gru import KFAC

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--text", type=Path)
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--checkpoint", type=Path, default=Path("out/truncated.pt"))
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
text = load_text(args.text).to(device)
streams = text[: len(text) // 32 * 32].view(32, -1)
pieces = streams.unfold(1, 33, 32).unbind(1)

torch.manual_seed(0)
model = CharacterModel().to(device)
optimizer = KFAC(model)
scaler = torch.amp.GradScaler(device)
parts = {"model": model, "optimizer": optimizer, "scaler": scaler}
first, state = 0, None
if args.checkpoint.exists():
    saved = torch.load(args.checkpoint, map_location=device, weights_only=True)
    for name, part in parts.items():
        part.load_state_dict(saved[name])
    first, state = saved["step"], saved["state"]
    print(f"resuming at step {first}")

args.checkpoint.parent.mkdir(parents=True, exist_ok=True)
for step in range(first, args.steps):
    place = step % len(pieces)
    with torch.autocast(device):
        loss, state = model(pieces[place], state if place else None)
    state = state.detach()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    if (step + 1) % 50 == 0 or step + 1 == args.steps:
        saved = {name: part.state_dict() for name, part in parts.items()}
        draft = args.checkpoint.with_suffix(".draft")
        torch.save(saved | {"step": step + 1, "state": state}, draft)
        draft.replace(args.checkpoint)
        print(f"step {step + 1}: loss {loss.item():.6f}")
