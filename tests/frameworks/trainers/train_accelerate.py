import os

import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration

project = ProjectConfiguration(
    "out", logging_dir="out/logs", automatic_checkpoint_naming=True, total_limit=2
)
accelerator = Accelerator(project_config=project, log_with="tensorboard")
accelerator.init_trackers("demo")
model = torch.nn.Linear(100, 100)
optimizer = torch.optim.Adam(model.parameters())
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)
model, optimizer, schedule = accelerator.prepare(model, optimizer, schedule)
if path := os.environ.get("SYNCD_RESUME_FROM"):
    accelerator.load_state(path)
    project.iteration = int(path.rpartition("_")[2]) + 1
for step in range(schedule.state_dict()["last_epoch"] + 1, 7):
    loss = model(torch.ones(100)).square().mean()
    accelerator.backward(loss)
    optimizer.step()
    schedule.step()
    optimizer.zero_grad()
    print("step", step)
    if step % 2 == 0:
        accelerator.log({"loss": loss.item()}, step)
        accelerator.save_state()
accelerator.end_training()
