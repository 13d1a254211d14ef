"""The chat models that write and test labels: a local one, or one behind an OpenAI-compatible endpoint."""

import json
import os
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.client import HTTPException
from urllib.parse import urlsplit

import torch
from torch.nn.utils.rnn import pad_sequence

from isotrope.activations.models import ModelFiles
from isotrope.activations.resident import ResidentModel
from isotrope.errors import InputError, explained

# From prompts, and the most tokens of an answer, to the answers.
Judge = Callable[[Sequence[str], int], list[str]]
# Not OPENAI_API_KEY, which would then go to whatever endpoint is named.
KEY_VARIABLE = "ISOTROPE_API_KEY"
REQUESTS_AT_ONCE, PATIENCE_SECONDS, RETRY_SECONDS = 8, 120, (2, 10, 30)


def remote_judge(endpoint: str, model: str) -> Judge:
    if urlsplit(endpoint).scheme not in ("http", "https") or urlsplit(endpoint).username:
        raise InputError(f"--endpoint should be an http or https address, with any key in ${KEY_VARIABLE}")
    key, parts = os.environ.get(KEY_VARIABLE, "").strip(), urlsplit(endpoint)
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"${KEY_VARIABLE} holds a line break or another character that no key has")
    address = parts._replace(
        path=parts.path.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
    ).geturl()

    def ask(prompt: str, most_tokens: int) -> str:
        body = {
            "model": model,
            "messages": [{"role": "user", "content": prompt}],
            "max_tokens": most_tokens,
            "temperature": 0,
        }
        request = urllib.request.Request(
            address, json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        if key:
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        with explained(
            f"{parts.netloc} gave no answer from '{model}'",
            OSError,
            HTTPException,
            ValueError,
            LookupError,
            TypeError,
        ):
            for wait in (*RETRY_SECONDS, None):
                try:
                    with urllib.request.urlopen(request, timeout=PATIENCE_SECONDS) as response:
                        return str(json.load(response)["choices"][0]["message"]["content"] or "")
                except urllib.error.HTTPError as error:
                    if wait is None or (error.code != 429 and error.code < 500):
                        cause = " ".join(f"{error} {error.read().decode(errors='replace')}".split())
                        raise OSError((cause.replace(key, "***") if key else cause)[:300]) from None
                    time.sleep(wait)
        raise AssertionError

    def judge(prompts: Sequence[str], most_tokens: int) -> list[str]:
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            return list(pool.map(partial(ask, most_tokens=most_tokens), prompts))

    return judge


def local_judge(name: str, device: torch.device) -> Judge:
    files = ModelFiles(name)
    tokenizer, vocabulary = files.tokenizer, files.vocabulary
    if tokenizer is None or not tokenizer.chat_template:
        raise InputError(f"--judge {name} is no chat model; for one behind an API, give --endpoint too")
    model = ResidentModel(files, device).holding(range(files.depth), head=True)

    @torch.no_grad()
    def judge(prompts: Sequence[str], most_tokens: int) -> list[str]:
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        texts = tokenizer.apply_chat_template(
            chats, tokenize=False, add_generation_prompt=True, enable_thinking=False
        )
        rows = [torch.tensor(ids) for ids in tokenizer(texts, add_special_tokens=False)["input_ids"]]
        files.check_context(max(map(len, rows)) + most_tokens)
        ids, mask = (
            pad_sequence(each, batch_first=True, padding_value=filler, padding_side="left").to(device)
            for each, filler in ((rows, vocabulary.padding), (list(map(torch.ones_like, rows)), 0))
        )
        written = model.generate(
            ids,
            attention_mask=mask,
            max_new_tokens=most_tokens,
            do_sample=False,
            pad_token_id=vocabulary.padding,
        )
        return tokenizer.batch_decode(written[:, ids.shape[1] :], skip_special_tokens=True)

    return judge
