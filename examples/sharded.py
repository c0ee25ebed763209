"""The training job that the MPI and the DistributedDataParallel example both run."""

import argparse
from pathlib import Path

import torch
from characters import load_text, windows
from torch import nn

from kfac_gru import KFAC


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Train a character model on several ranks.")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--hidden", type=int, default=128)
    parser.add_argument("--layers", type=int, default=1)
    parser.add_argument("--checkpoint", type=Path, help="where to save at the end")
    return parser.parse_args()


def train(
    args: argparse.Namespace, model: nn.Module, optimizer: KFAC, rank: int, size: int
) -> None:
    device = next(model.parameters()).device
    local = getattr(model, "module", model)
    text = load_text(args.text)
    training, held_out = text.tensor_split([len(text) * 9 // 10])
    validation = windows(held_out, 128, 48, seed=0).to(device)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, args.steps)
    for step in range(1, args.steps + 1):
        loss, _ = model(windows(training, 24, 48, seed=step * size + rank).to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if rank == 0 and (step % 50 == 0 or step == args.steps):
            with torch.no_grad():
                print(f"step {step}: validation loss {local(validation)[0]:.4f}", flush=True)
    if args.checkpoint:
        optimizer.flush()  # Every rank calls this; one saves.
        if rank == 0:
            state = {"model": local.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(state, args.checkpoint)
