"""Writes tests/released/format-1.tar.xz: jobs begun and finished by the release of format version 1.

The archive holds no path of the machine that made it: all jobs appear to have run in /project.
"""

import io
import json
import os
import random
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

COMMIT = "f331139"
ROOT = Path(__file__).resolve().parents[1]
STUDY = """
source = { model = "model", layer = 1, data = "text.jsonl" }
store = { tokens = "1k" }
train = { context = 32, held_out_tokens = 512, width = 32, k = 4, batch_size = 128, tokens = "2k" }
eval = { metrics = "core", context = 32 }
"""


def write_jobs():
    """Runs under the released code, in an empty folder."""
    import numpy as np
    import pytest
    import tiny
    from helpers import activations, stop_at

    import isotrope
    from isotrope.commands import collect

    def interrupt(*_):
        raise KeyboardInterrupt

    tiny.model(Path("model"))
    rng = random.Random(0)
    texts = [" ".join(rng.choices(tiny.WORDS, k=length)) for length in [60] * 150 + [6000] * 4]
    tiny.write_rows(Path("text.jsonl"), [{"text": text} for text in texts])
    Path("text.txt").write_text("\n".join(texts))
    x = activations(1000, 8).numpy()
    x[::50] *= 6
    np.save("x.npy", np.concatenate([x, x]))
    Path("study.toml").write_text(STUDY)

    exact = {"precision": "float32", "quiet": True}
    text = {"model": "model", "layer": 1, "data": "text.jsonl", "context": 32, "held_out_tokens": 512}
    sae = {"width": 32, "k": 4, "batch_size": 128, "tokens": 5120}
    isotrope.collect(**text, **exact, tokens=1000, out="store")
    jobs = {
        "from-model": text | sae | {"seed": 3, "closing_tokens": 512, "closing_loss": "ce"},
        "from-text-file": text | sae | {"data": "text.txt", "strength": 0.5},
        "from-store": sae | {"activations": "store", "whitening": "none"},
        "from-array": sae | {"activations": "x.npy"},
    }
    Path("jobs.json").write_text(json.dumps(jobs))
    with pytest.MonkeyPatch.context() as patch:
        for name, options in jobs.items():
            isotrope.train(**options, **exact, out=f"finished/{name}")
            stop_at(patch, 20, interrupt)
            with pytest.raises(KeyboardInterrupt):
                isotrope.train(**options, **exact, out=f"begun/{name}")

        # A store that was stopped after its first shard.
        text |= {"tokens": 17_000, "seed": 3}
        patch.setattr(collect, "SHARD_BYTES", 1)
        isotrope.collect(**text, **exact, out="whole-store")
        Path("whole-store/shard-000001.safetensors").rename("finished/shard-000001.safetensors")
        real = collect._Writer.advance
        patch.setattr(collect._Writer, "advance", lambda it: interrupt() if it.chunk else real(it))
        with pytest.raises(KeyboardInterrupt):
            isotrope.collect(**text, **exact, out="begun/store")
    isotrope.run_study("study.toml", out="study", quiet=True)


def is_kept(path):
    # Resuming a store never reads the rows that it has, so the test makes up that large shard.
    skipped = {"whole-store", "cache", "figures", ".lock", "report.html"} & set(path.parts)
    return not skipped and path.as_posix() != "begun/store/shard-000000.safetensors"


def main():
    with tempfile.TemporaryDirectory() as code, tempfile.TemporaryDirectory() as work:
        archive = subprocess.check_output(["git", "archive", COMMIT, "src", "tests"], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as released:
            released.extractall(code, filter="data")
        environment = os.environ | {"PYTHONPATH": f"{code}/src{os.pathsep}{code}/tests"}
        subprocess.run([sys.executable, __file__, "jobs"], cwd=work, env=environment, check=True)
        with tarfile.open(ROOT / "tests/released/format-1.tar.xz", "w:xz") as out:
            for path in sorted(filter(Path.is_file, Path(work).rglob("*"))):
                if is_kept(name := path.relative_to(work)):
                    content = path.read_bytes()
                    if path.suffix == ".json":
                        content = content.replace(os.fsencode(Path(work).resolve()), b"/project")
                    entry = tarfile.TarInfo(name.as_posix())
                    entry.size = len(content)
                    out.addfile(entry, io.BytesIO(content))


if __name__ == "__main__":
    write_jobs() if sys.argv[1:] == ["jobs"] else main()
