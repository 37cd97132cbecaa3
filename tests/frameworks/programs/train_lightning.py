"""Trains with Lightning's DeepSpeedStrategy: RANKS OUTPUT EPOCHS. It knows nothing of unified_ckpt.

With `export OUTPUT` it converts the last checkpoint in Lightning's way, and writes that model's outputs.
"""

import json
import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DeepSpeedStrategy
from lightning.pytorch.utilities.deepspeed import convert_zero_checkpoint_to_fp32_state_dict
from torch import nn

GLOBAL_BATCH = 6
SAMPLES = torch.randn(12, 5, generator=torch.Generator().manual_seed(0))


class Regression(lightning.LightningModule):
    def __init__(self, width, learning_rate):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(5, width), nn.Tanh(), nn.Linear(width, 5))
        self.losses = {}

    def training_step(self, batch):
        loss = nn.functional.mse_loss(self.layers(batch), batch.flip(1))
        self.losses[self.global_step + 1] = self.all_gather(loss).mean().item()
        self.log("loss", self.losses[self.global_step + 1])
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.hparams.learning_rate)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=6)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def train(ranks, output, epochs):
    lightning.seed_everything(0)
    torch.manual_seed(ranks)  # so that a resume on other ranks starts from other weights
    model = Regression(width=7, learning_rate=0.05)
    zero = {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 5000}
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy=DeepSpeedStrategy(config={"zero_optimization": zero, "zero_allow_untested_optimizer": True}),
        callbacks=[ModelCheckpoint(output, monitor="loss", save_last=True, enable_version_counter=False)],
        max_epochs=epochs,
        logger=False,
        enable_progress_bar=False,
    )
    loader = torch.utils.data.DataLoader(SAMPLES, batch_size=GLOBAL_BATCH // ranks, shuffle=True)
    trainer.fit(model, loader, ckpt_path="last")
    if trainer.is_global_zero:
        (output / "losses.json").write_text(json.dumps(model.losses))


def export(output):
    convert_zero_checkpoint_to_fp32_state_dict(output / "last.ckpt", output / "model.pt")
    model = Regression.load_from_checkpoint(output / "model.pt")
    torch.save(model.layers(SAMPLES).detach(), output / "outputs.pt")


if sys.argv[1] == "export":
    export(Path(sys.argv[2]))
else:
    train(int(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
