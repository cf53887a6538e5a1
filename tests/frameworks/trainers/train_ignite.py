import os

import torch
from ignite.engine import Events, create_supervised_trainer
from ignite.handlers import Checkpoint, DiskSaver, global_step_from_engine

model = torch.nn.Linear(100, 100)
optimizer = torch.optim.Adam(model.parameters())
trainer = create_supervised_trainer(model, optimizer, torch.nn.MSELoss())
state = {"model": model, "optimizer": optimizer, "trainer": trainer}
saver = Checkpoint(
    state,
    DiskSaver("out", require_empty=False),
    n_saved=2,
    global_step_transform=global_step_from_engine(trainer),
)
trainer.add_event_handler(
    Events.ITERATION_COMPLETED, lambda: print("step", trainer.state.iteration)
)
trainer.add_event_handler(Events.EPOCH_COMPLETED, saver)
if path := os.environ.get("SYNCD_RESUME_FROM"):
    Checkpoint.load_objects(state, path)
trainer.run([(torch.ones(100), torch.ones(100))] * 2, max_epochs=3)
