"""The Trainer, with a LoRA adapter if the argument is `peft`."""

import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint


class Progress(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        print("step", state.global_step)


torch.manual_seed(0)
config = GPT2Config(
    vocab_size=8, n_positions=4, n_embd=32, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0
)
model = GPT2LMHeadModel(config)
if sys.argv[1:] == ["peft"]:
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(model, LoraConfig(r=96, task_type="CAUSAL_LM", fan_in_fan_out=True))
data = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}] * 4
arguments = TrainingArguments(
    "out",
    max_steps=6,
    per_device_train_batch_size=1,
    logging_steps=2,
    eval_strategy="steps",
    eval_steps=2,
    save_steps=2,
    save_total_limit=2,
    # The highest loss counts as the best, so that the best checkpoint is not the last.
    load_best_model_at_end=True,
    metric_for_best_model="loss",
    greater_is_better=True,
    report_to="tensorboard",
    disable_tqdm=True,
)
trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data, callbacks=[Progress])
trainer.train(resume_from_checkpoint=get_last_checkpoint("out"))
trainer.save_model()
