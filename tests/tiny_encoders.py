"""Tiny random encoders, and images, sounds and proteins for them."""

import random

import numpy as np
import soundfile
import torch
import transformers
from PIL import Image
from tiny import WORDS

SHAPE = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
VISION = SHAPE | {"image_size": 16, "patch_size": 4}
RESIDUES = "LAGVSERTIDPKQNFYMHWC"
RATE = 16_000


def _cropping():
    return transformers.BitImageProcessor(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})


def _bert(folder):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    (folder / "vocab.txt").write_text("\n".join(words))
    model = transformers.BertForMaskedLM(transformers.BertConfig(**SHAPE, vocab_size=len(words)))
    return model, transformers.BertTokenizer.from_pretrained(folder)


def _esm(folder):
    words = ["<cls>", "<pad>", "<eos>", "<unk>", *RESIDUES, "<mask>"]
    (folder / "vocab.txt").write_text("\n".join(words))
    options = {"pad_token_id": 1, "mask_token_id": len(words) - 1, "max_position_embeddings": 1026}
    config = transformers.EsmConfig(
        **SHAPE, **options, vocab_size=len(words), position_embedding_type="rotary", token_dropout=True
    )
    return transformers.EsmForMaskedLM(config), transformers.EsmTokenizer(str(folder / "vocab.txt"))


def _whisper(_folder):
    """Its window is 1 s, or 50 frames."""
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in _WHISPER.items()}
    ids = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0)
    config = transformers.WhisperConfig(
        **sizes, **ids, d_model=16, num_mel_bins=8, max_source_positions=50, vocab_size=10, init_std=0.2
    )
    processor = transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1)
    return transformers.WhisperForConditionalGeneration(config), processor


def _wav2vec2(_folder):
    options = {"conv_dim": [8] * 7, "num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
    model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**SHAPE, **options))
    return model, transformers.Wav2Vec2FeatureExtractor()


def _clip(_folder):
    config = transformers.CLIPConfig(vision_config=VISION, text_config=SHAPE | {"hidden_size": 24})
    return transformers.CLIPModel(config), _cropping()


def _dinov2(_folder):
    config = transformers.Dinov2WithRegistersConfig(**VISION, num_register_tokens=2, initializer_range=0.2)
    return transformers.Dinov2WithRegistersModel(config), _cropping()


def _dinov3(_folder):
    return transformers.DINOv3ViTModel(
        transformers.DINOv3ViTConfig(**VISION, num_register_tokens=1)
    ), _cropping()


def _beit(_folder):
    return transformers.BeitModel(
        transformers.BeitConfig(**VISION, use_relative_position_bias=True)
    ), _cropping()


def _vit(_folder):
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**VISION))
    return model, transformers.ViTImageProcessor(size={"height": 16, "width": 16})


_WHISPER = {"layers": 3, "attention_heads": 2, "ffn_dim": 32}
MAKERS = {
    each.__name__[1:]: each
    for each in (_dinov2, _dinov3, _beit, _vit, _clip, _whisper, _wav2vec2, _bert, _esm)
}


def model(folder, family):
    torch.manual_seed(0)
    for part in MAKERS[family](folder):
        part.save_pretrained(folder)
    return folder


def image(seed, tint=0):
    """Blocks of colour, of which one channel is brighter."""
    pixels = np.random.default_rng(seed).integers(160, size=(5, 6, 3), dtype=np.uint8)
    pixels[..., tint] += 90
    return Image.fromarray(pixels).resize((24, 20), Image.Resampling.NEAREST)


def sound(seed, seconds, pitch=0, rate=RATE):
    """A tone that wanders within one of three bands."""
    rng, times = np.random.default_rng(seed), np.arange(round(seconds * rate)) / rate
    base, speed, phase = 300 * 3**pitch * rng.uniform(0.8, 1.2), rng.uniform(2, 9), rng.uniform(0, 6)
    return 0.4 * np.sin(
        2 * np.pi * base * times + 0.2 * base / speed * np.sin(2 * np.pi * speed * times + phase)
    )


def images(folder):
    for number in range(240):
        (own := folder / "rgb"[number % 3]).mkdir(exist_ok=True)
        image(number, number % 3).save(own / f"{number}.png")
    return folder


def sounds(folder):
    for number in range(120):
        (own := folder / ("low", "middle", "high")[number % 3]).mkdir(exist_ok=True)
        soundfile.write(own / f"{number}.wav", sound(number, 0.3 + number % 7 / 4, number % 3), RATE)
    return folder


def proteins():
    rng = random.Random(0)
    return ["".join(rng.choices(RESIDUES, k=rng.randint(20, 200))) for _ in range(200)]


def fasta(path):
    lines = (f">protein {i}\n{each[:60]}\n{each[60:]}\n" for i, each in enumerate(proteins()))
    path.write_text("".join(lines))
    return path
