import os
import random

import pytest
import tokenizers
import torch
import transformers
from helpers import write_rows
from hypothesis import settings

import isotrope

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("quick", max_examples=30, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

WORDS = [f"w{i}" for i in range(120)]
_SHAPE = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4}
_CONFIGS = {
    "neox": lambda **ids: transformers.GPTNeoXConfig(**_SHAPE, **ids),
    "gpt2": lambda **ids: transformers.GPT2Config(n_embd=32, n_layer=3, n_head=4, **ids),
    "llama": lambda **ids: transformers.LlamaConfig(**_SHAPE, **ids),
    "gemma2": lambda **ids: transformers.Gemma2Config(**_SHAPE, head_dim=8, num_key_value_heads=2, **ids),
}


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def tiny_models(tmp_path_factory):
    vocabulary = {word: i for i, word in enumerate(["<s>", "<unk>", *WORDS])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="<s>")
    tokenizer.chat_template = "{% for message in messages %}w0 {{ message.content }} {% endfor %}"
    folders = {}
    for name, make in _CONFIGS.items():
        torch.manual_seed(0)
        config = make(
            vocab_size=len(vocabulary), bos_token_id=0, eos_token_id=0, pad_token_id=0, initializer_range=0.1
        )
        folders[name] = tmp_path_factory.mktemp(name)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folders[name])
        tokenizer.save_pretrained(folders[name])
    return folders


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    rng = random.Random(0)
    rows = [{"text": " ".join(rng.choices(WORDS, k=rng.randint(20, 120)))} for _ in range(900)]
    return write_rows(tmp_path_factory.mktemp("data") / "corpus.jsonl", rows)


@pytest.fixture(scope="session")
def source(tiny_models, corpus):
    return {"model": tiny_models["neox"], "layer": 1, "data": corpus, "context": 32, "quiet": True}


@pytest.fixture(scope="session")
def task_rows():
    """Each label and each confound favours its own words."""
    rng = random.Random(1)
    return [
        {
            "text": " ".join(
                rng.choices(
                    WORDS + 8 * WORDS[5 * i : 5 * i + 5] + 30 * WORDS[50 + 5 * j : 55 + 5 * j],
                    k=rng.randint(10, 40),
                )
            ),
            "label": str(i),
            "confound": confound,
        }
        for i in range(3)
        for j, confound in enumerate(("a", "b"))
        for _ in range(150)
    ]


@pytest.fixture(scope="session")
def task_file(tmp_path_factory, task_rows):
    return write_rows(tmp_path_factory.mktemp("tasks") / "crossed.jsonl", task_rows)


@pytest.fixture(scope="session")
def trained(tmp_path_factory, source):
    out = tmp_path_factory.mktemp("trained")
    return isotrope.train(**source, width=128, k=8, batch_size=256, tokens="30k", out=out)
