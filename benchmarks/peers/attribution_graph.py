"""circuit-tracer on an exported folder: its latents and outputs, an attribution graph, and feature files."""

import gzip
import json
from pathlib import Path

import torch
from circuit_tracer import ReplacementModel, attribute
from circuit_tracer.frontend.feature_models import Model
from circuit_tracer.graph import compute_graph_scores
from circuit_tracer.utils import create_graph_files
from harness import serve


def answer(folder, model, prompt, graphs):
    model = ReplacementModel.from_pretrained(model, folder, device=torch.device("cpu"), dtype=torch.float32)
    ids, transcoders = model.ensure_tokenized(prompt), model.transcoders
    inputs, hook = model.get_caching_hooks(lambda name: name.endswith(model.feature_input_hook))[:2]
    with torch.no_grad():
        model.run_with_hooks(ids, fwd_hooks=hook)
        parts = transcoders.compute_attribution_components(torch.cat(list(inputs.values())))
    graph = attribute(prompt, model, max_n_logits=3, batch_size=128)
    create_graph_files(graph, Path(folder).name, graphs)
    index, features = json.loads(gzip.decompress(Path(folder, "features/index.json.gz").read_bytes())), []
    for layer, _, latent in graph.active_features.tolist():
        offsets, data = index[str(layer)]["offsets"], Path(folder, "features", index[str(layer)]["filename"])
        record = data.read_bytes()[offsets[latent] + 4 : offsets[latent + 1]]
        features.append(Model.model_validate_json(gzip.decompress(record)))
    return {
        "ids": ids,
        "latents": parts["activation_matrix"].to_dense().transpose(0, 1).flatten(1),
        "outputs": parts["reconstruction"].transpose(0, 1).flatten(1),
        "nodes": len(features),
        "scores": [float(each) for each in compute_graph_scores(graph)],
    }


if __name__ == "__main__":
    serve(answer)
