import os

import torch
from mmengine.model import BaseModel
from mmengine.runner import Runner

# Its checkpoints hold objects that torch refuses to load by default.
os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"


class Model(BaseModel):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(100, 100)

    def forward(self, inputs, mode):
        print("step", runner.iter + 1)
        return {"loss": self.layer(inputs).square().mean()}


runner = Runner(
    Model(),
    work_dir="out",
    train_dataloader=torch.utils.data.DataLoader([{"inputs": torch.ones(100)}] * 2),
    optim_wrapper={"optimizer": {"type": "Adam"}},
    train_cfg={"by_epoch": True, "max_epochs": 3},
    default_hooks={"checkpoint": {"type": "CheckpointHook", "interval": 1, "max_keep_ckpts": 2}},
    resume=True,
)
runner.train()
