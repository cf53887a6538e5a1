"""Train a small language model for real, and keep its checkpoints for the benchmarks.

    python benchmarks/train.py DIRECTORY

It needs torch and transformers, and downloads SmolLM2-135M. The model is cut to four layers and to
the tokens of the text, which is Python's own language reference. That leaves 17 M parameters.
"""

import copy
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LAYERS, _BATCH, _CONTEXT = 4, 2, 32


def main(directory):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model, tokens = _load()
    scratch = type(model)(model.config)
    _train(directory / "fp32", copy.deepcopy(model), tokens, (50, 100, 150))
    _train(directory / "bf16", copy.deepcopy(model), tokens, (50, 100, 150, 550), torch.bfloat16)
    _train(directory / "scratch", scratch, tokens, (50, 100), rate=6e-4)
    model.requires_grad_(False).model.layers[-1].self_attn.requires_grad_(True)
    _train(directory / "frozen", model, tokens, (50, 100, 150), save=_save_one_file)


def _load():
    text = "\n".join(topics.values())
    ids = torch.tensor(AutoTokenizer.from_pretrained(_MODEL)(text, verbose=False)["input_ids"])
    used, tokens = ids.unique(return_inverse=True)
    model = AutoModelForCausalLM.from_pretrained(
        _MODEL, num_hidden_layers=_LAYERS, dtype=torch.float32
    )
    rows = model.get_input_embeddings().weight[used].detach().clone()
    model.resize_token_embeddings(len(used)).weight.data.copy_(rows)
    return model, tokens


def _save_folder(directory, step, weights, optimizer, losses):
    """As Hugging Face's Trainer lays it out."""
    (folder := directory / f"checkpoint-{step}").mkdir(parents=True)
    save_file(weights, folder / "model.safetensors")
    torch.save(optimizer.state_dict(), folder / "optimizer.pt")
    (folder / "trainer_state.json").write_text(f'{{"global_step": {step}}}')


def _save_one_file(directory, step, weights, optimizer, losses):
    """The list of losses grows, which moves every tensor in the file."""
    directory.mkdir(parents=True, exist_ok=True)
    state = {"losses": losses, "model": weights, "optimizer": optimizer.state_dict()}
    torch.save(state, directory / f"checkpoint-{step}.pt")


def _train(directory, model, tokens, steps, dtype=torch.float32, rate=2e-5, save=_save_folder):
    """Weights and Adam are in `dtype`. Products are in fp32, since many CPUs crawl in bf16."""
    computing = dict(model.named_parameters())
    weights = {name: parameter.detach().to(dtype) for name, parameter in computing.items()}
    trained = [name for name, parameter in computing.items() if parameter.requires_grad]
    optimizer, losses = torch.optim.AdamW([weights[n] for n in trained], rate, fused=True), []
    for step in range(1, max(steps) + 1):
        starts = torch.randint(len(tokens) - _CONTEXT, (_BATCH,))
        batch = torch.stack([tokens[start : start + _CONTEXT] for start in starts])
        (loss := model(batch, labels=batch, use_cache=False).loss).backward()
        for name in trained:
            weights[name].grad = computing[name].grad.to(dtype)
        optimizer.step()
        model.zero_grad()
        for name in trained:
            computing[name].data.copy_(weights[name])
        losses.append(loss.item())
        if step in steps:
            print(f"{directory.name}: step {step}, loss {sum(losses[-20:]) / 20:.2f}", flush=True)
            save(directory, step, weights, optimizer, losses)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
