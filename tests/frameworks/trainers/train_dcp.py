import json
import os
import shutil

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

model = torch.nn.Linear(100, 100)
optimizer = torch.optim.Adam(model.parameters())


def state_at(step):
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "step": step}


state, saving = state_at(0), None
if path := os.environ.get("SYNCD_RESUME_FROM"):
    dcp.load(state, checkpoint_id=path)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
os.makedirs("out", exist_ok=True)
with open("out/metrics.jsonl", "a") as log:
    for step in range(state["step"] + 1, 7):
        loss = model(torch.ones(100)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print("step", step)
        if step % 2 == 0:
            print(json.dumps({"step": step, "loss": loss.item()}), file=log, flush=True)
            if saving:
                saving.result()
            shutil.rmtree(f"out/step_{step - 4}", ignore_errors=True)
            saving = dcp.async_save(state_at(step), checkpoint_id=f"out/step_{step}")
if saving:
    saving.result()
