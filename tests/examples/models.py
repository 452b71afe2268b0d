"""The models that the examples are tested on, and what transformers makes of them."""

import functools
import shutil
from pathlib import Path

from examples import gpt2

EXAMPLES = Path(gpt2.__file__).parent
LIGHTHOUSE = "The lighthouse keeper opened the door and"
CONTINUATION = " saw a man standing in the doorway."


@functools.cache
def distilgpt2():
    return gpt2.download(gpt2.DEFAULT_MODEL)


def make_tiny(folder):
    """Save a random GPT-2 that nothing divides evenly, with fewer heads than some tests' ranks."""
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(n_embd=16, n_head=2, n_layer=3, n_inner=23))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(std=0.5)
    model.save_pretrained(folder)
    shutil.copy(distilgpt2() / "tokenizer.json", folder)
    return folder


@functools.cache
def _reference(folder):
    from transformers import AutoTokenizer, GPT2LMHeadModel

    tokenizer = AutoTokenizer.from_pretrained(gpt2.DEFAULT_MODEL)
    return tokenizer, GPT2LMHeadModel.from_pretrained(folder).eval()


@functools.cache
def reference_text(folder, prompt, count):
    tokenizer, model = _reference(folder)
    inputs = tokenizer(prompt, return_tensors="pt")
    tokens = model.generate(
        **inputs, max_new_tokens=count, do_sample=False, pad_token_id=tokenizer.eos_token_id
    )
    return tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def reference_logits(folder, tokens):
    import torch

    with torch.no_grad():
        return _reference(folder)[1](torch.tensor([tokens])).logits[0].numpy()
