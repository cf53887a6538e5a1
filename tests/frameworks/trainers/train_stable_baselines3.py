import os

from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import VecNormalize


class Progress(BaseCallback):
    def _on_step(self):
        print("step", self.num_timesteps)
        return True


def sibling(path, kind):
    return path.replace("rl_model_", f"rl_model_{kind}_").removesuffix(".zip") + ".pkl"


environment = make_vec_env("CartPole-v1", seed=0)
if path := os.environ.get("SYNCD_RESUME_FROM"):
    model = DQN.load(path, VecNormalize.load(sibling(path, "vecnormalize"), environment))
    model.load_replay_buffer(sibling(path, "replay_buffer"))
else:
    model = DQN("MlpPolicy", VecNormalize(environment), buffer_size=500, train_freq=1, seed=0)
model.set_logger(configure("out", ["csv"]))
saver = CheckpointCallback(2, "out/checkpoints", save_replay_buffer=True, save_vecnormalize=True)
model.learn(6 - model.num_timesteps, [Progress(), saver], reset_num_timesteps=False)
model.dump_logs()
model.save("out/model")
