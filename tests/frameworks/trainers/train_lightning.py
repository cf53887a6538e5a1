"""`last.ckpt` is a copy, or a link if the argument is `link`."""

import os
import sys

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger


class Model(lightning.LightningModule):
    def __init__(self, lr=0.001):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(100, 100)

    def training_step(self, batch, _):
        print("step", self.global_step + 1)
        loss = self.layer(batch).square().mean()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.lr)


lightning.Trainer(
    max_epochs=3,
    logger=CSVLogger("out"),
    callbacks=ModelCheckpoint(save_last="link" if sys.argv[1:] == ["link"] else True),
    log_every_n_steps=2,
    enable_progress_bar=False,
).fit(
    Model(),
    torch.utils.data.DataLoader(torch.ones(2, 100)),
    ckpt_path=os.environ.get("SYNCD_RESUME_FROM") or None,
)
