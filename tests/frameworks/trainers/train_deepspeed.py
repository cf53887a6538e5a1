import os
import shutil
import tempfile

import deepspeed
import torch

# What the launcher would set up, for one process and with no port to agree on.
os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
meeting = f"file://{tempfile.mkdtemp()}/group"
torch.distributed.init_process_group("gloo", init_method=meeting, rank=0, world_size=1)

model = torch.nn.Linear(100, 100)
config = {
    "train_batch_size": 1,
    "zero_optimization": {"stage": 1, "reduce_bucket_size": 100_000},
}
optimizer = torch.optim.Adam(model.parameters())
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
engine.load_checkpoint("out")
for step in range(engine.global_steps + 1, 7):
    engine.backward(engine(torch.ones(1, 100)).square().mean())
    engine.step()
    print("step", step)
    if step % 2 == 0:
        engine.save_checkpoint("out")
        shutil.rmtree(f"out/global_step{step - 4}", ignore_errors=True)
