import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import torch

import isotrope
from isotrope import InputError
from isotrope.activations.models import ModelFiles
from isotrope.analysis import judges
from isotrope.analysis.labels import detection_score
from isotrope.sae import Relu


@pytest.fixture
def endpoint(monkeypatch):
    """Its labels are the marked words, and it looks for those."""
    state = SimpleNamespace(requests=[], failures=[], says_none=False)

    def answer(prompt):
        if "In which" not in prompt:
            return " ".join(sorted(set(re.findall(r"<< ?(w\d+)>>", prompt))))
        words = set(prompt.partition("\n")[0].split())
        found = [
            number
            for number, text in re.findall(r"^(\d+)\. (.*)$", prompt, re.M)
            if words & set(text.split())
        ]
        return "None." if state.says_none or not found else ", ".join(found)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            state.requests.append((self.path, self.headers["Authorization"], body))
            self.send_response(status := state.failures.pop(0) if state.failures else 200)
            self.end_headers()
            if status != 200:
                self.wfile.write(f"{self.headers['Authorization']} ".encode() * 20)
            self.wfile.write(
                json.dumps(
                    {"choices": [{"message": {"content": answer(body["messages"][0]["content"])}}]}
                ).encode()
            )

        def log_message(self, *_):
            pass

    monkeypatch.setattr(judges, "RETRY_SECONDS", (0,))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        state.address = f"http://127.0.0.1:{server.server_port}/v1"
        yield state
        server.shutdown()


@pytest.fixture
def word_sae(tiny_models):
    """Latent i fires on word i alone."""
    embedding = ModelFiles(str(tiny_models["neox"])).load([]).get_input_embeddings().weight[2:22]
    rows = embedding / embedding.square().sum(1, keepdim=True)
    metadata = {"model_name": str(tiny_models["neox"]), "hook_name": "blocks.0.hook_resid_pre"}
    return isotrope.SAE(Relu(), rows.T, torch.full((20,), -0.98), embedding, torch.zeros(32), metadata)


def test_labels_are_scored_beside_the_baseline_and_resume(endpoint, word_sae, corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "not-for-this")
    options = {
        "judge": "mock",
        "endpoint": endpoint.address,
        "data": corpus,
        "tokens": 20_000,
        "context": 32,
        "count": 12,
        "quiet": True,
    }
    endpoint.failures = [429, *[200] * 17, 401]
    with pytest.raises(InputError, match="401"):
        isotrope.label(word_sae, **options, out=tmp_path / "labels")
    assert {key for _, key, _ in endpoint.requests} == {None}
    # The endpoint is not recorded, so it has to be named again.
    with pytest.raises(InputError, match="different job"):
        isotrope.label(word_sae, out=tmp_path / "labels")
    endpoint.requests.clear()
    monkeypatch.setenv("ISOTROPE_API_KEY", "secret")
    labels = isotrope.label(word_sae, **options, out=tmp_path / "labels")
    assert len(endpoint.requests) == 1 + 2 * 4
    assert {(path, key, body["model"]) for path, key, body in endpoint.requests} == {
        ("/v1/chat/completions", "Bearer secret", "mock")
    }
    assert len(labels) == 12 and all(each.text == f"w{latent}" for latent, each in labels.items())
    assert labels.score > 0.85
    assert "written by the model mock" in repr(labels) and "0.714" in repr(labels)
    assert not re.search("secret|127.0", (tmp_path / "labels/labels.json").read_text())

    endpoint.says_none = True
    assert isotrope.label(word_sae, **options, latents=[1]).score == pytest.approx(labels.baseline)
    browsing = {
        "data": corpus,
        "tokens": 500,
        "labels": tmp_path / "labels",
        "out": tmp_path / "pages",
        "quiet": True,
    }
    assert '"judge":"mock"' in (isotrope.browse(word_sae, **browsing).parent / "data/index.js").read_text()
    with pytest.raises(InputError, match="another SAE"):
        isotrope.browse(word_sae.rescaled(torch.full((20,), 2.0)), **browsing)


@pytest.mark.parametrize(
    ("answer", "score"),
    [("1, 3", 1), ("1 and 3.", 1), ("None", 1 / 3), ("2", 0), ("4", None), ("I think 1", None), ("", None)],
)
def test_answers_are_read_strictly(answer, score):
    assert detection_score(answer, [True, False, True]) == (score and pytest.approx(score))


def test_a_local_chat_model_writes_a_label(word_sae, corpus, source):
    options = {"data": corpus, "tokens": 20_000, "context": 8, "latents": [3], "quiet": True}
    labels = isotrope.label(word_sae, judge="HuggingFaceTB/SmolLM2-135M-Instruct", **options)
    assert len(labels[3].text) > 2
    with pytest.raises(InputError, match="no chat model"):
        isotrope.label(word_sae, judge="HuggingFaceTB/SmolLM2-135M", **options)
    with pytest.raises(InputError, match="http or https"):
        isotrope.label(word_sae, judge="mock", endpoint="localhost:8000", **options)


@pytest.mark.parametrize("key", ["sk-0123456789abcdefghijklmnopqrstuvwxyz", "sk-0123\n456"])
def test_no_error_shows_the_key(endpoint, monkeypatch, key):
    monkeypatch.setenv(judges.KEY_VARIABLE, key)
    endpoint.failures = [401]
    with pytest.raises(isotrope.InputError, match=r"401|line break") as error:
        judges.remote_judge(endpoint.address, "judge")(["Say OK."], 2)
    assert "sk-" not in str(error.value)
