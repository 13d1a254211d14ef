"""Tiny random models, and text and tasks in their vocabulary."""

import json
import random

import tokenizers
import torch
import transformers

WORDS = [f"w{i}" for i in range(120)]
_SHAPE = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4}
FAMILIES = {
    "neox": lambda **ids: transformers.GPTNeoXConfig(**_SHAPE, **ids),
    "gpt2": lambda **ids: transformers.GPT2Config(n_embd=32, n_layer=3, n_head=4, **ids),
    "llama": lambda **ids: transformers.LlamaConfig(**_SHAPE, **ids),
    "gemma2": lambda **ids: transformers.Gemma2Config(
        **_SHAPE, head_dim=8, num_key_value_heads=2, attn_logit_softcapping=0.05, **ids
    ),
}


def model(folder, family="neox"):
    vocabulary = {word: i for i, word in enumerate(["<s>", "<unk>", *WORDS])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="<s>")
    tokenizer.chat_template = "{% for message in messages %}w0 {{ message.content }} {% endfor %}"
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    config = FAMILIES[family](
        vocab_size=len(vocabulary), bos_token_id=0, eos_token_id=0, pad_token_id=0, initializer_range=0.1
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def corpus(path):
    rng = random.Random(0)
    return write_rows(
        path, [{"text": " ".join(rng.choices(WORDS, k=rng.randint(20, 120)))} for _ in range(900)]
    )


def task_rows():
    """Each label and each confound favours its own words."""
    rng, rows = random.Random(1), []
    for i in range(3):
        for j, confound in enumerate("ab"):
            words = WORDS + 8 * WORDS[5 * i : 5 * i + 5] + 30 * WORDS[50 + 5 * j : 55 + 5 * j]
            texts = (" ".join(rng.choices(words, k=rng.randint(10, 40))) for _ in range(150))
            rows += ({"text": text, "label": str(i), "confound": confound} for text in texts)
    return rows


def task(path):
    return write_rows(path, task_rows())


def edited(folder, original, change):
    """A copy of a model, after `change` has had it."""
    model = transformers.AutoModelForCausalLM.from_pretrained(original)
    with torch.no_grad():
        change(model)
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(original).save_pretrained(folder)
    return folder
