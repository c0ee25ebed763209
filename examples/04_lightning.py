"""K-FAC under Lightning's Trainer (pip install lightning)."""

import argparse
from pathlib import Path

import lightning
from characters import CharacterModel, load_text, windows
from torch import Tensor
from torch.utils.data import DataLoader

from kfac_gru import KFAC


class Module(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = CharacterModel()

    def training_step(self, text: Tensor) -> Tensor:
        loss, _ = self.model(text)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> KFAC:
        return KFAC(self)

    def validation_step(self, text: Tensor) -> None:
        self.log("validation", self.model(text)[0], prog_bar=True)

    def on_validation_start(self) -> None:
        """Validate, and save checkpoints, at the averaged weights."""
        for optimizer in self.trainer.optimizers:
            optimizer.eval()

    def on_train_batch_start(self, *_: object) -> None:
        self.optimizers().train()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--devices", type=int, default=1)
    args = parser.parse_args()
    lightning.seed_everything(0)
    data = DataLoader(windows(load_text(args.text), 32 * args.steps, 32, seed=0), batch_size=32)
    held_out = DataLoader(windows(load_text(args.text), 64, 32, seed=1), batch_size=32)
    trainer = lightning.Trainer(
        max_epochs=1, devices=args.devices, logger=False, enable_checkpointing=False
    )
    trainer.fit(Module(), data, held_out)
    print(f"validation loss {trainer.callback_metrics['validation']:.3f}")
