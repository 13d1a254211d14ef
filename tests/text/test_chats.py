import json
import random

import numpy as np
import pytest
import tiny
import torch
import transformers
from helpers import SMALL
from hypothesis import given
from hypothesis import strategies as st

import isotrope
from isotrope import InputError
from isotrope.activations.from_model import ModelSource
from isotrope.activations.models import ModelFiles
from isotrope.config import SourceOptions
from isotrope.text.chats import ChatOptions
from isotrope.text.padding import by_length, lengths, token_ids
from isotrope.text.version_1 import VocabularyV1
from isotrope.training.trainer import Trainer

CHAT, BASE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M"


def conversation(*turns):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    rng = random.Random(0)

    def turn(words):
        return " ".join(rng.choices(words, k=rng.randint(3, 30)))

    rows = [
        {
            "messages": conversation(
                *(turn(words) for words in [tiny.WORDS[1:60], tiny.WORDS[60:]] * rng.randint(1, 3))
            )
        }
        for _ in range(400)
    ]
    return tiny.write_rows(tmp_path_factory.mktemp("chats") / "chats.jsonl", rows)


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    """SmolLM2-Instruct's tokenizer, whose BOS and EOS are its turn markers, on a tiny model."""
    tokenizer, folder = transformers.AutoTokenizer.from_pretrained(CHAT), tmp_path_factory.mktemp("chat")
    tokenizer.save_pretrained(folder)
    config = tiny.FAMILIES["llama"](vocab_size=len(tokenizer), bos_token_id=1, eos_token_id=2, pad_token_id=2)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def test_conversations_start_their_rows_and_turn_markers_are_learnt(chat_model, chats):
    source = ModelSource(
        SourceOptions(
            model=chat_model, layer=1, data=chats, held_out_tokens=2000, max_norm_ratio=float("inf")
        )
    )
    tokenizer, tokens = source.hooked.files.tokenizer, source.held_out_contexts()
    assert tokenizer.convert_ids_to_tokens(source.exclusion.special_ids) == ["<|endoftext|>"]
    written = {
        tokenizer.apply_chat_template(json.loads(line)["messages"], tokenize=False)
        for line in chats.read_text().splitlines()
    }
    rows = [
        row[row != 0] for row in (*tokens, *torch.from_numpy(np.stack(list(source.contexts.training(0)))))
    ]
    assert set(map(tokenizer.decode, rows)) == written
    model = transformers.AutoModelForCausalLM.from_pretrained(chat_model)
    expected = [
        model.model(row[None], output_hidden_states=True).hidden_states[2][0] for row in rows[: len(tokens)]
    ]
    torch.testing.assert_close(source.held_out(), torch.cat(expected), atol=2e-3, rtol=2e-2)


def test_plain_text_on_a_chat_model_opens_with_no_turn_marker(chat_model):
    files = ModelFiles(str(chat_model))
    assert (files.vocabulary.opener, files.vocabulary.special) == (0, [0])
    earlier = VocabularyV1(files.tokenizer, files.vocabulary.size, files.config)
    assert (earlier.opener, set(earlier.special)) == (1, {1, 2})


@pytest.mark.parametrize("template", [CHAT, "file"])
def test_a_base_model_borrows_a_template(template, tmp_path):
    lender, messages = transformers.AutoTokenizer.from_pretrained(CHAT), conversation("Hello", "Good day")
    (file := tmp_path / "template.jinja").write_text(lender.chat_template)
    vocabulary = ModelFiles(BASE, chat=ChatOptions(str(file) if template == "file" else template)).vocabulary
    assert vocabulary.tokenizer.decode(vocabulary.encode([messages])[0]) == lender.apply_chat_template(
        messages, tokenize=False
    )
    with pytest.raises(InputError, match="give --chat-template"):
        ModelFiles(BASE).vocabulary.encode([messages])


@pytest.fixture(scope="module")
def by_assistant(chat_model):
    return ModelFiles(str(chat_model), chat=ChatOptions(roles=("assistant",))).vocabulary


@given(
    st.lists(
        st.sampled_from(["assistant", "user", "a", "né 😀", "two\nlines", "x y"]), min_size=2, max_size=6
    )
)
def test_only_the_assistants_words_and_its_end_of_turn_count(by_assistant, turns):
    (row,) = by_assistant.encode([messages := conversation(*turns)])
    decode = by_assistant.tokenizer.decode
    assert decode(token_ids(torch.from_numpy(row))) == by_assistant.chats.text(messages)
    assert decode(row[row >= 0]) == "".join(f"{turn}<|im_end|>" for turn in turns[1::2])


def test_tool_calls_trailing_space_and_parts_belong_to_their_turn(chat_model, tmp_path):
    calls = "{% for c in m.tool_calls or [] %}[{{ c }}]{% endfor %}"
    turn = "<|im_start|>{{ m.role }}\n{{ m.content }}" + calls + "<|im_end|>"
    reply = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    (file := tmp_path / "template.jinja").write_text(
        "{% for m in messages %}" + turn + "{% endfor %}" + reply
    )
    vocabulary = ModelFiles(str(chat_model), chat=ChatOptions(str(file), ("assistant",))).vocabulary
    messages = conversation("A", None, "B", "See", "C", [{"type": "text", "text": "Done\n"}])
    messages[1]["tool_calls"] = messages[3]["tool_calls"] = ["f"]
    (row,) = vocabulary.encode([messages])
    assert vocabulary.tokenizer.decode(row[row >= 0]) == "[f]<|im_end|>See[f]<|im_end|>Done\n<|im_end|>"


def test_a_few_chats_among_texts_stay_whole_and_a_rejected_one_is_left_out(
    source, corpus, chats, tmp_path, capsys
):
    odd = json.dumps({"messages": conversation([{"type": "image"}], "w1")})
    (data := tmp_path / "mixed.jsonl").write_text(
        "\n".join([corpus.read_text(), *chats.read_text().splitlines()[:9], odd])
    )
    for seed in range(3):
        opened = ModelSource(
            SourceOptions(model=source["model"], layer=0, data=data, seed=seed, held_out_tokens=999)
        )
        assert opened.contexts.length == 2048
    list(opened.contexts.training(0))
    assert "left out: a turn holds something other than text" in capsys.readouterr().err


def test_a_closing_step_on_conversations_has_a_whole_batch(source, chats, tmp_path, monkeypatch):
    real, sizes = Trainer.step, []
    monkeypatch.setattr(
        Trainer, "step", lambda trainer, z, *more: sizes.append(len(z)) or real(trainer, z, *more)
    )
    options = source | SMALL | {"data": chats, "context": None, "batch_size": 512, "closing_tokens": 1024}
    isotrope.train(**options, k=4, out=tmp_path / "run")
    assert min(sizes[-2:]) > 480


def test_turns_are_found_where_the_template_rewrites_them(chat_model, tmp_path):
    turn = "{{ m.role }}:\n{{ m.content.split('</think>')[-1] | trim }}<|im_end|>"
    template = "{% for m in messages %}" + turn + "{% endfor %}"
    (file := tmp_path / "template.jinja").write_text(template)
    vocabulary = ModelFiles(str(chat_model), chat=ChatOptions(str(file), ("assistant",))).vocabulary
    (row,) = vocabulary.encode([conversation("Why?", "<think>Hm</think>Because. ", "And?", "")])
    assert vocabulary.tokenizer.decode(row[row >= 0]) == "Because.<|im_end|>"


def test_an_sae_of_the_assistants_turns_is_trained_scored_and_shown_on_those(
    tiny_models, chats, tmp_path, capsys
):
    source = {
        "model": tiny_models["llama"],
        "layer": 1,
        "data": chats,
        "max_norm_ratio": float("inf"),
        "quiet": True,
    }
    store = isotrope.collect(**source, roles="Assistant", context=64, tokens=6000, out=tmp_path / "store")
    assert "lose their ends" in capsys.readouterr().err
    tokens = store.held_out_contexts()
    # The assistant speaks the words from the 60th on.
    assert tokens[tokens > 0].min() >= 62
    assert len(store.held_out()) == (tokens > 0).sum()
    run = isotrope.train(activations=store, **SMALL, k=4, closing_tokens=256, out=tmp_path / "run")
    assert np.isfinite(run.scores["ce_loss_increase"])

    (scores,) = isotrope.evaluate(run.folder, data=chats, metrics="core", tokens=400, quiet=True)
    (every,) = isotrope.evaluate(
        run.folder, data=chats, metrics="core", tokens=400, roles=["user", "assistant"], quiet=True
    )
    assert scores["explained_variance"] > every["explained_variance"] + 0.02
    assert isotrope.browse(run.folder, data=chats, tokens=500, out=tmp_path / "pages", quiet=True).exists()


def test_the_loss_of_padded_conversations_is_that_of_each_alone(tiny_models, chats, trained, tmp_path):
    lines = chats.read_text().splitlines()[:12]
    (data := tmp_path / "few.jsonl").write_text("\n".join(lines))
    options = {"metrics": "core", "precision": "float32", "max_norm_ratio": float("inf"), "quiet": True}
    (scores,) = isotrope.evaluate(trained.folder, data=data, **options)
    model, vocabulary = (
        transformers.AutoModelForCausalLM.from_pretrained(tiny_models["neox"]),
        ModelFiles(str(tiny_models["neox"])).vocabulary,
    )
    rows = [
        torch.from_numpy(row)[None]
        for row in vocabulary.encode([json.loads(line)["messages"] for line in lines])
    ]
    total = sum(model(row, labels=row).loss.item() * (row.numel() - 1) for row in rows)
    assert scores["ce_loss_without_sae"] == pytest.approx(
        total / sum(row.numel() - 1 for row in rows), abs=1e-4
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"roles": ["user", "robot"]}, "no turn of the role robot"),
        ({"roles": "assistant", "data": "sample"}, "--roles is for conversations"),
        ({"chat_template": "./none.jinja"}, "--chat-template"),
    ],
)
def test_options_that_fit_no_conversation(source, chats, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        isotrope.collect(**source | {"data": chats} | options, tokens=1000, out=tmp_path / "store")


@given(st.lists(st.integers(1, 100), min_size=1, max_size=30), st.integers(1, 400))
def test_batches_by_length_cover_each_row_once(sizes, most):
    tokens = (torch.arange(100) < torch.tensor(sizes)[:, None]).long()
    batches = list(by_length(tokens, 0, most))
    assert sorted(row for rows, _ in batches for row in rows.tolist()) == list(range(len(sizes)))
    for rows, columns in batches:
        assert lengths(tokens, 0)[rows].max() <= columns.stop
        assert tokens[rows, columns].sum() == tokens[rows].sum()
        assert len(rows) == 1 or len(rows) * columns.stop <= most
