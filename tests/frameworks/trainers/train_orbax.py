import os

import jax
import orbax.checkpoint as ocp

state = {"weights": jax.random.normal(jax.random.key(0), (100, 100))}
options = ocp.CheckpointManagerOptions(max_to_keep=2)
with ocp.CheckpointManager(os.path.abspath("out"), options=options) as manager:
    if done := manager.latest_step() or 0:
        state = manager.restore(done, args=ocp.args.StandardRestore(state))
    for step in range(done + 1, 7):
        state = jax.tree.map(lambda weights: 0.9 * weights, state)
        print("step", step)
        if step % 2 == 0:
            manager.save(step, args=ocp.args.StandardSave(state))
