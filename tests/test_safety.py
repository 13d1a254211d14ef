"""Faults of the surroundings, and other people's files."""

import http.server
import json
import shutil
import threading
from types import SimpleNamespace
from urllib.request import Request, urlopen

import datasets
import pytest
from helpers import activations, contents

import isotrope
from isotrope import InputError, tensor_files
from isotrope.activations import batches
from isotrope.text import contexts

SMALL = {"width": 64, "batch_size": 256, "tokens": "20k", "quiet": True}
TOKEN = "hf_" + "x" * 34


def weights(folder):
    return (folder / "sae_weights.safetensors").read_bytes()


def fill_the_disk(monkeypatch, after):
    real, writes = tensor_files.save_file, iter(range(10**6))

    def save(tensors, path, metadata):
        if next(writes) >= after:
            path.write_bytes(b"half")
            raise OSError(28, "No space left on device")
        real(tensors, path, metadata)

    monkeypatch.setattr(tensor_files, "save_file", save)


def test_a_full_disk_and_a_truncated_checkpoint(tmp_path, monkeypatch):
    options, out = SMALL | {"activations": activations(), "checkpoint_seconds": 1e-9}, tmp_path / "cut"
    with monkeypatch.context() as patch, pytest.raises(InputError, match="No space left"):
        fill_the_disk(patch, after=5)
        isotrope.train(**options, out=out)
    (part,) = (out / "checkpoint").glob("*.safetensors")
    whole = part.read_bytes()
    part.write_bytes(whole[:-9])
    with pytest.raises(InputError, match=f"{part.name}.*start over"):
        isotrope.train(**options, out=out)
    part.write_bytes(whole)
    (out / "checkpoint/.ipynb_checkpoints").mkdir()
    isotrope.train(**options, out=out)
    assert weights(out) == weights(isotrope.train(**options, out=tmp_path / "whole").folder)


@pytest.fixture
def flaky(corpus, monkeypatch):
    """Serves the corpus on loopback, and hangs up on reads past the middle while `drops` lasts."""
    data, state = corpus.read_bytes(), {"drops": 0}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            first, _, last = self.headers.get("Range", "=0-").partition("=")[2].partition("-")
            part = data[int(first) : int(last or len(data)) + 1]
            self.send_response(206)
            self.send_header("Content-Length", len(part))
            self.end_headers()
            dropped = int(first) > len(data) // 2 and state["drops"] > 0
            state["drops"] -= dropped
            self.wfile.write(part[:10] if dropped else part)

        def log_message(self, *_):
            pass

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()

    def rows():
        rest = b""
        for start in range(0, len(data), 8192):
            request = Request(
                f"http://127.0.0.1:{server.server_port}", headers={"Range": f"bytes={start}-{start + 8191}"}
            )
            *lines, rest = (rest + urlopen(request).read()).split(b"\n")
            yield from map(json.loads, lines)

    monkeypatch.setattr(
        datasets, "load_dataset", lambda *_, **__: SimpleNamespace(shuffle=lambda **_: rows())
    )
    yield state
    server.shutdown()


def test_a_dropped_connection_is_retried_or_saves_and_resumes(tmp_path, source, flaky, monkeypatch):
    monkeypatch.setattr("isotrope.text.documents.RETRY_SECONDS", (0, 0))
    monkeypatch.setattr(contexts, "BUFFERED_CHARACTERS", 2000)
    monkeypatch.setattr(contexts.Contexts, "buffered_tokens", 100)
    monkeypatch.setattr(contexts, "SAMPLED_CHARACTERS", 0)
    monkeypatch.setattr(contexts, "TOKENISED_AT_ONCE", 2000)
    monkeypatch.setattr(batches, "WINDOW_ROWS", 4096)
    options = (
        source
        | SMALL
        | {"data": "owner/text", "tokens": "50k", "held_out_tokens": 1000, "whitener_tokens": 1024}
        | {"passes": 1}
    )
    expected = weights(isotrope.train(**options, out=tmp_path / "whole").folder)
    flaky["drops"] = 2
    assert weights(isotrope.train(**options, out=tmp_path / "retried").folder) == expected
    flaky["drops"] = 99
    with pytest.raises(InputError, match="streaming owner/text failed"):
        isotrope.train(**options, out=tmp_path / "cut")
    assert (tmp_path / "cut/checkpoint/index.json").exists()
    flaky["drops"] = 0
    assert weights(isotrope.train(**options, out=tmp_path / "cut").folder) == expected


def test_a_models_own_code_is_not_run(tmp_path, source):
    model = shutil.copytree(source["model"], tmp_path / "model")
    (model / "trap.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "trap.Config", "AutoModelForCausalLM": "trap.Model"}
    (model / "config.json").write_text(json.dumps({"model_type": "trap", "auto_map": classes}))
    with pytest.raises(InputError, match="custom code"):
        isotrope.collect(**source | {"model": model}, tokens=100, out=tmp_path / "out")
    assert not (tmp_path / "ran").exists()


def test_no_access_token_is_shown_or_saved(tmp_path, source, monkeypatch, capsys):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    isotrope.train(**source | SMALL | {"quiet": False}, out=tmp_path)
    assert not any(TOKEN.encode() in data for data in contents(tmp_path).values())

    def refuse(*_, **__):
        raise OSError(f"401 for https://me:secret@example.org/a?Signature=secret with Bearer {TOKEN}")

    monkeypatch.setattr(datasets, "load_dataset", refuse)
    with pytest.raises(InputError, match="401") as caught:
        isotrope.train(**source | {"data": "owner/text"}, out=tmp_path / "other")
    shown = str(caught.value) + "".join(capsys.readouterr())
    assert TOKEN not in shown and "secret" not in shown
