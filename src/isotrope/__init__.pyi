# Written by scripts/write_stubs.py.
from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from isotrope import architectures as architectures
from isotrope.analysis.attribution import attribute as attribute
from isotrope.analysis.contrast import contrast as contrast
from isotrope.analysis.encoding import encode as encode
from isotrope.analysis.labels import Labels
from isotrope.analysis.profiles import profile as profile
from isotrope.architectures import Architecture as Architecture
from isotrope.architectures import Batch as Batch
from isotrope.architectures import register as register
from isotrope.commands.landscape import LandscapeResult
from isotrope.commands.study.forecast import Forecast
from isotrope.config import AttributeConfig as AttributeConfig
from isotrope.config import BrowseConfig as BrowseConfig
from isotrope.config import CollectConfig as CollectConfig
from isotrope.config import ContrastConfig as ContrastConfig
from isotrope.config import DemoConfig as DemoConfig
from isotrope.config import DiffConfig as DiffConfig
from isotrope.config import EncodeConfig as EncodeConfig
from isotrope.config import EvalConfig as EvalConfig
from isotrope.config import ExportConfig as ExportConfig
from isotrope.config import LabelConfig as LabelConfig
from isotrope.config import LandscapeConfig as LandscapeConfig
from isotrope.config import ProfileConfig as ProfileConfig
from isotrope.config import PushConfig as PushConfig
from isotrope.config import ReportConfig as ReportConfig
from isotrope.config import SpectrumConfig as SpectrumConfig
from isotrope.config import StudyConfig as StudyConfig
from isotrope.config import TrainConfig as TrainConfig
from isotrope.errors import InputError as InputError
from isotrope.evaluation.metrics import Encoded as Encoded
from isotrope.evaluation.metrics import register_metric as register_metric
from isotrope.formats import load as load
from isotrope.kernels import SparseCode as SparseCode
from isotrope.reports.diff import DiffResult
from isotrope.reports.scores import Evaluation
from isotrope.reports.spectra import Spectra
from isotrope.reports.study import StudyReport
from isotrope.sae import SAE as SAE
from isotrope.sae import Crosscoder as Crosscoder
from isotrope.sae import CrossLayerTranscoder as CrossLayerTranscoder
from isotrope.sae import Transcoder as Transcoder
from isotrope.splicing import splice as splice
from isotrope.training.log import LogLine as LogLine
from isotrope.training.result import TrainResult

__version__: str

def browse(
    saes: SAE
    | str
    | PathLike[str]
    | Sequence[SAE | str | PathLike[str]]
    | Mapping[str, SAE | str | PathLike[str]],
    config: BrowseConfig | None = ...,
    /,
    *,
    model: str | PathLike[str] | None = ...,
    layer: int | str | PathLike[str] | None = ...,
    data: Sequence[str | PathLike[str]] | str | PathLike[str] = ...,
    activations: Any = ...,
    tokens: int | str = ...,
    out: str | PathLike[str] = ...,
    device: str | PathLike[str] = ...,
    kernels: Literal["auto", "portable", "triton"] = ...,
    quiet: bool = ...,
    revision: str | PathLike[str] | None = ...,
    second_model: str | PathLike[str] | None = ...,
    second_revision: str | PathLike[str] | None = ...,
    text_column: str | PathLike[str] | None = ...,
    split: str | PathLike[str] = ...,
    context: int | str | None = ...,
    chat_template: str | PathLike[str] | None = ...,
    roles: Sequence[str | PathLike[str]] | str | PathLike[str] = ...,
    token_type: Literal["patch", "class", "register"] | None = ...,
    precision: Literal["auto", "float32"] = ...,
    max_norm_ratio: float | str | None = ...,
    seed: int | str = ...,
    transfer: bool = ...,
    labels: Sequence[str | PathLike[str]] | str | PathLike[str] = ...,
) -> Path:
    """Write pages for one SAE, or for two side by side, and return the index's path."""

def collect(
    config: CollectConfig | None = ...,
    /,
    *,
    model: str | PathLike[str] | None = ...,
    layer: int | str | PathLike[str] | Sequence[int | str | PathLike[str]] | None = ...,
    data: Sequence[str | PathLike[str]] | str | PathLike[str] = ...,
    tokens: int | str = ...,
    out: str | PathLike[str] = ...,
    device: str | PathLike[str] = ...,
    kernels: Literal["auto", "portable", "triton"] = ...,
    quiet: bool = ...,
    revision: str | PathLike[str] | None = ...,
    second_model: str | PathLike[str] | None = ...,
    second_revision: str | PathLike[str] | None = ...,
    text_column: str | PathLike[str] | None = ...,
    split: str | PathLike[str] = ...,
    context: int | str | None = ...,
    chat_template: str | PathLike[str] | None = ...,
    roles: Sequence[str | PathLike[str]] | str | PathLike[str] = ...,
    token_type: Literal["patch", "class", "register"] | None = ...,
    precision: Literal["auto", "float32"] = ...,
    max_norm_ratio: float | str | None = ...,
    seed: int | str = ...,
    held_out_tokens: int | str = ...,
    transcode: bool = ...,
    input_layer: int | str | PathLike[str] | None = ...,
    cross_layer: bool = ...,
    crosscode: bool = ...,
) -> Any:
    """Store activations for `train(activations=...)`.

    Returns the `Store`; for several layers, a dict of them by layer."""

def demo(
    config: DemoConfig | None = ...,
    /,
    *,
    out: str | PathLike[str] = ...,
    device: str | PathLike[str] = ...,
    kernels: Literal["auto", "portable", "triton"] = ...,
    quiet: bool = ...,
) -> Evaluation:
    """Collect, train and evaluate on the bundled text."""

def diff(
    base: str | PathLike[str],
    tuned: str | PathLike[str],
    config: DiffConfig | None = ...,
    /,
    *,
    layer: int | str | PathLike[str] = ...,
    data: Sequence[str | PathLike[str]] | str | PathLike[str] = ...,
    out: str | PathLike[str] = ...,
    tokens: int | str | None = ...,
    width: int | str | None = ...,
    k: int | str | None = ...,
    arch: str | PathLike[str] = ...,
    l1: float | str | None = ...,
    l0: float | str | None = ...,
    prefixes: Sequence[int | str] | int | str = ...,
    arch_options: Mapping[str, Any] = ...,
    whitening: Literal["gentle", "pca", "zca", "none"] = ...,
    strength: float | str = ...,
    denoise: float | str = ...,
    loss_whitening: float | str = ...,
    whitener_tokens: int | str | None = ...,
    recipe: Literal["default", "paper"] = ...,
    passes: int | str | None = ...,
    batch_size: int | str | None = ...,
    lr: float | str | None = ...,
    bias_lr_factor: float | str | None = ...,
    encoder_lr_factor: float | str | None = ...,
    encoder_coupling: float | str | None = ...,
    warmup_steps: int | str | None = ...,
    decay_steps: int | str | None = ...,
    betas: Sequence[float | str] | None = ...,
    adam_epsilon: float | str | None = ...,
    max_grad_norm: float | str | None = ...,
    initialisation: Literal["data", "uniform", "gaussian"] | None = ...,
    decoder_norm: Literal["unit", "free"] | None = ...,
    dead_after: int | str | None = ...,
    aux_weight: float | str | None = ...,
    aux_k: int | str | None = ...,
    bandwidth: float | str | None = ...,
    threshold_steps: int | str | None = ...,
    penalty_warmup_steps: int | str | None = ...,
    steering_rate: float | str | None = ...,
    shuffle_tokens: int | str | None = ...,
    closing_tokens: int | str | None = ...,
    closing_loss: Literal["kl", "ce"] = ...,
    closing_lr: float | str | None = ...,
    device: str | PathLike[str] = ...,
    kernels: Literal["auto", "portable", "triton"] = ...,
    quiet: bool = ...,
    revision: str | PathLike[str] | None = ...,
    second_revision: str | PathLike[str] | None = ...,
    text_column: str | PathLike[str] | None = ...,
    split: str | PathLike[str] = ...,
    context: int | str | None = ...,
    chat_template: str | PathLike[str] | None = ...,
    roles: Sequence[str | PathLike[str]] | str | PathLike[str] = ...,
    token_type: Literal["patch", "class", "register"] | None = ...,
    precision: Literal["auto", "float32"] = ...,
    max_norm_ratio: float | str | None = ...,
    seed: int | str = ...,
    held_out_tokens: int | str = ...,
    profile_tokens: int | str = ...,
    checkpoint_seconds: float | str = ...,
) -> DiffResult:
    """Train a crosscoder on two models, and write pages of the latents that tell them apart."""

def evaluate(
    saes: SAE
    | str
    | PathLike[str]
    | Sequence[SAE | str | PathLike[str]]
    | Mapping[str, SAE | str | PathLike[str]],
    config: EvalConfig | None = ...,
    /,
    *,
    model: str | PathLike[str] | None = ...,
    layer: int | str | PathLike[str] | None = ...,
    data: Sequence[str | PathLike[str]] | str | PathLike[str] = ...,
    activations: Any = ...,
    tasks: Sequence[str | PathLike[str]] | str | PathLike[str] = ...,
    tokens: int | str = ...,
    metrics: Sequence[str | PathLike[str]] | str | PathLike[str] = ...,
    texts_per_class: int | str = ...,
    probe_seeds: int | str = ...,
    ce_tokens: int | str = ...,
    cache: str | PathLike[str] | None = ...,
    cache_gb: float | str = ...,
    device: str | PathLike[str] = ...,
    kernels: Literal["auto", "portable", "triton"] = ...,
    quiet: bool = ...,
    revision: str | PathLike[str] | None = ...,
    second_model: str | PathLike[str] | None = ...,
    second_revision: str | PathLike[str] | None = ...,
    text_column: str | PathLike[str] | None = ...,
    split: str | PathLike[str] = ...,
    context: int | str = ...,
    chat_template: str | PathLike[str] | None = ...,
    roles: Sequence[str | PathLike[str]] | str | PathLike[str] = ...,
    token_type: Literal["patch", "class", "register"] | None = ...,
    precision: Literal["auto", "float32"] = ...,
    max_norm_ratio: float | str | None = ...,
    seed: int | str = ...,
    transfer: bool = ...,
    references: bool = ...,
    json: str | PathLike[str] | None = ...,
) -> Evaluation:
    """Score one SAE, several, or several by name. `activations` may also be a tensor or an array."""

def export(
    sae: SAE | str | PathLike[str],
    config: ExportConfig | None = ...,
    /,
    *,
    format: Literal["saelens", "sparsify", "dictionary_learning", "circuit-tracer"] = ...,
    out: str | PathLike[str] = ...,
    data: Sequence[str | PathLike[str]] | str | PathLike[str] = ...,
    tokens: int | str = ...,
    device: str | PathLike[str] = ...,
    kernels: Literal["auto", "portable", "triton"] = ...,
    quiet: bool = ...,
    model: str | PathLike[str] | None = ...,
    layer: int | str | PathLike[str] | None = ...,
    revision: str | PathLike[str] | None = ...,
    second_model: str | PathLike[str] | None = ...,
    second_revision: str | PathLike[str] | None = ...,
    text_column: str | PathLike[str] | None = ...,
    split: str | PathLike[str] = ...,
    context: int | str | None = ...,
    chat_template: str | PathLike[str] | None = ...,
    roles: Sequence[str | PathLike[str]] | str | PathLike[str] = ...,
    token_type: Literal["patch", "class", "register"] | None = ...,
    precision: Literal["auto", "float32"] = ...,
    max_norm_ratio: float | str | None = ...,
    seed: int | str = ...,
    transfer: bool = ...,
    activations: Any = ...,
) -> Path:
    """The peer's loader gives the same latents and reconstruction."""

def label(
    sae: SAE | str | PathLike[str],
    config: LabelConfig | None = ...,
    /,
    *,
    model: str | PathLike[str] | None = ...,
    layer: int | str | PathLike[str] | None = ...,
    data: Sequence[str | PathLike[str]] | str | PathLike[str] = ...,
    activations: Any = ...,
    tokens: int | str = ...,
    out: str | PathLike[str] | None = ...,
    device: str | PathLike[str] = ...,
    kernels: Literal["auto", "portable", "triton"] = ...,
    quiet: bool = ...,
    revision: str | PathLike[str] | None = ...,
    second_model: str | PathLike[str] | None = ...,
    second_revision: str | PathLike[str] | None = ...,
    text_column: str | PathLike[str] | None = ...,
    split: str | PathLike[str] = ...,
    context: int | str | None = ...,
    chat_template: str | PathLike[str] | None = ...,
    roles: Sequence[str | PathLike[str]] | str | PathLike[str] = ...,
    token_type: Literal["patch", "class", "register"] | None = ...,
    precision: Literal["auto", "float32"] = ...,
    max_norm_ratio: float | str | None = ...,
    seed: int | str = ...,
    transfer: bool = ...,
    latents: Sequence[int | str] | int | str = ...,
    judge: str | PathLike[str] = ...,
    endpoint: str | PathLike[str] | None = ...,
    count: int | str = ...,
) -> Labels:
    """Model-written labels, each with its detection score. Nothing leaves this machine without `endpoint`."""

def landscape(
    config: LandscapeConfig | None = ...,
    /,
    *,
    out: str | PathLike[str] = ...,
    angles: int | str = ...,
    points: int | str = ...,
    dictionaries: int | str = ...,
    seed: int | str = ...,
    quiet: bool = ...,
) -> LandscapeResult:
    """Compute and draw the paper's landscapes."""

def push(
    sae: SAE | str | PathLike[str],
    config: PushConfig | None = ...,
    /,
    *,
    repo: str | PathLike[str] = ...,
    public: bool = ...,
    overwrite: bool = ...,
) -> str:
    """Upload the SAE and its card, and nothing else from its folder. Returns the id that `load` takes."""

def report(
    runs: str | PathLike[str] | Sequence[str | PathLike[str]] | Mapping[str, str | PathLike[str]],
    config: ReportConfig | None = ...,
    /,
    *,
    out: str | PathLike[str] = ...,
) -> Path:
    """Write a page for one run's folder, several, or several by name, and return its path."""

def spectrum(
    config: SpectrumConfig | None = ...,
    /,
    *,
    model: str | PathLike[str] | None = ...,
    layer: int | str | PathLike[str] | Sequence[int | str | PathLike[str]] | None = ...,
    data: Sequence[str | PathLike[str]] | str | PathLike[str] = ...,
    activations: Any = ...,
    tokens: int | str = ...,
    out: str | PathLike[str] = ...,
    device: str | PathLike[str] = ...,
    kernels: Literal["auto", "portable", "triton"] = ...,
    quiet: bool = ...,
    revision: str | PathLike[str] | None = ...,
    text_column: str | PathLike[str] | None = ...,
    split: str | PathLike[str] = ...,
    context: int | str | None = ...,
    chat_template: str | PathLike[str] | None = ...,
    roles: Sequence[str | PathLike[str]] | str | PathLike[str] = ...,
    token_type: Literal["patch", "class", "register"] | None = ...,
    precision: Literal["auto", "float32"] = ...,
    max_norm_ratio: float | str | None = ...,
    seed: int | str = ...,
    held_out_tokens: int | str = ...,
    transcode: bool = ...,
    input_layer: int | str | PathLike[str] | None = ...,
) -> Spectra:
    """A `Spectrum` for each layer or store, by name."""

def run_study(
    file: str | PathLike[str],
    config: StudyConfig | None = ...,
    /,
    *,
    out: str | PathLike[str] = ...,
    device: str | PathLike[str] = ...,
    kernels: Literal["auto", "portable", "triton"] = ...,
    quiet: bool = ...,
    dry_run: bool = ...,
) -> StudyReport | Forecast:
    """Run what the study in a TOML file still lacks, and write its report."""

def train(
    config: TrainConfig | None = ...,
    /,
    *,
    callbacks: Sequence[Callable[[LogLine], dict[str, float] | None]] = ...,
    model: str | PathLike[str] | None = ...,
    layer: int | str | PathLike[str] | Sequence[int | str | PathLike[str]] | None = ...,
    data: Sequence[str | PathLike[str]] | str | PathLike[str] = ...,
    activations: Any = ...,
    out: str | PathLike[str] = ...,
    tokens: int | str | None = ...,
    arch: str | PathLike[str] = ...,
    width: int | str | None = ...,
    k: int | str | None = ...,
    l0: float | str | None = ...,
    whitening: Literal["gentle", "pca", "zca", "none"] = ...,
    l1: float | str | None = ...,
    prefixes: Sequence[int | str] | int | str = ...,
    arch_options: Mapping[str, Any] = ...,
    skip: bool = ...,
    init: str | PathLike[str] | None = ...,
    strength: float | str = ...,
    denoise: float | str = ...,
    loss_whitening: float | str = ...,
    whitener_tokens: int | str | None = ...,
    recipe: Literal["default", "paper"] = ...,
    passes: int | str | None = ...,
    batch_size: int | str | None = ...,
    lr: float | str | None = ...,
    bias_lr_factor: float | str | None = ...,
    encoder_lr_factor: float | str | None = ...,
    encoder_coupling: float | str | None = ...,
    warmup_steps: int | str | None = ...,
    decay_steps: int | str | None = ...,
    betas: Sequence[float | str] | None = ...,
    adam_epsilon: float | str | None = ...,
    max_grad_norm: float | str | None = ...,
    initialisation: Literal["data", "uniform", "gaussian"] | None = ...,
    decoder_norm: Literal["unit", "free"] | None = ...,
    dead_after: int | str | None = ...,
    aux_weight: float | str | None = ...,
    aux_k: int | str | None = ...,
    bandwidth: float | str | None = ...,
    threshold_steps: int | str | None = ...,
    penalty_warmup_steps: int | str | None = ...,
    steering_rate: float | str | None = ...,
    shuffle_tokens: int | str | None = ...,
    closing_tokens: int | str | None = ...,
    closing_loss: Literal["kl", "ce"] = ...,
    closing_lr: float | str | None = ...,
    device: str | PathLike[str] = ...,
    kernels: Literal["auto", "portable", "triton"] = ...,
    quiet: bool = ...,
    revision: str | PathLike[str] | None = ...,
    second_model: str | PathLike[str] | None = ...,
    second_revision: str | PathLike[str] | None = ...,
    text_column: str | PathLike[str] | None = ...,
    split: str | PathLike[str] = ...,
    context: int | str | None = ...,
    chat_template: str | PathLike[str] | None = ...,
    roles: Sequence[str | PathLike[str]] | str | PathLike[str] = ...,
    token_type: Literal["patch", "class", "register"] | None = ...,
    precision: Literal["auto", "float32"] = ...,
    max_norm_ratio: float | str | None = ...,
    seed: int | str = ...,
    held_out_tokens: int | str = ...,
    transcode: bool = ...,
    input_layer: int | str | PathLike[str] | None = ...,
    cross_layer: bool = ...,
    crosscode: bool = ...,
    dimensions: int | str = ...,
    features: int | str = ...,
    active: float | str = ...,
    zipf: float | str = ...,
    correlation: float | str = ...,
    hierarchy: float | str = ...,
    noise: float | str = ...,
    anisotropy: float | str = ...,
    synthetic: bool = ...,
    data_seed: int | str | None = ...,
    snapshots: Sequence[int | str] | int | str = ...,
    log_to: Sequence[Literal["tensorboard", "wandb"]] | Literal["tensorboard", "wandb"] = ...,
    checkpoint_seconds: float | str = ...,
) -> TrainResult:
    """Train an SAE, continue an interrupted run, or extend a finished one.

    With several layers, the result holds one for each: `result[8].sae`.
    `activations` may also be an [n, d] tensor or array, or an iterable of batches.
    Each of `callbacks` is called with every `LogLine`."""

def train_many(
    variants: Iterable[TrainConfig | dict[str, Any]],
    /,
    *,
    callbacks: Sequence[Callable[[LogLine], dict[str, float] | None]] = ...,
    model: str | PathLike[str] | None = ...,
    layer: int | str | PathLike[str] | Sequence[int | str | PathLike[str]] | None = ...,
    data: Sequence[str | PathLike[str]] | str | PathLike[str] = ...,
    activations: Any = ...,
    out: str | PathLike[str] = ...,
    tokens: int | str | None = ...,
    arch: str | PathLike[str] = ...,
    width: int | str | None = ...,
    k: int | str | None = ...,
    l0: float | str | None = ...,
    whitening: Literal["gentle", "pca", "zca", "none"] = ...,
    l1: float | str | None = ...,
    prefixes: Sequence[int | str] | int | str = ...,
    arch_options: Mapping[str, Any] = ...,
    skip: bool = ...,
    init: str | PathLike[str] | None = ...,
    strength: float | str = ...,
    denoise: float | str = ...,
    loss_whitening: float | str = ...,
    whitener_tokens: int | str | None = ...,
    recipe: Literal["default", "paper"] = ...,
    passes: int | str | None = ...,
    batch_size: int | str | None = ...,
    lr: float | str | None = ...,
    bias_lr_factor: float | str | None = ...,
    encoder_lr_factor: float | str | None = ...,
    encoder_coupling: float | str | None = ...,
    warmup_steps: int | str | None = ...,
    decay_steps: int | str | None = ...,
    betas: Sequence[float | str] | None = ...,
    adam_epsilon: float | str | None = ...,
    max_grad_norm: float | str | None = ...,
    initialisation: Literal["data", "uniform", "gaussian"] | None = ...,
    decoder_norm: Literal["unit", "free"] | None = ...,
    dead_after: int | str | None = ...,
    aux_weight: float | str | None = ...,
    aux_k: int | str | None = ...,
    bandwidth: float | str | None = ...,
    threshold_steps: int | str | None = ...,
    penalty_warmup_steps: int | str | None = ...,
    steering_rate: float | str | None = ...,
    shuffle_tokens: int | str | None = ...,
    closing_tokens: int | str | None = ...,
    closing_loss: Literal["kl", "ce"] = ...,
    closing_lr: float | str | None = ...,
    device: str | PathLike[str] = ...,
    kernels: Literal["auto", "portable", "triton"] = ...,
    quiet: bool = ...,
    revision: str | PathLike[str] | None = ...,
    second_model: str | PathLike[str] | None = ...,
    second_revision: str | PathLike[str] | None = ...,
    text_column: str | PathLike[str] | None = ...,
    split: str | PathLike[str] = ...,
    context: int | str | None = ...,
    chat_template: str | PathLike[str] | None = ...,
    roles: Sequence[str | PathLike[str]] | str | PathLike[str] = ...,
    token_type: Literal["patch", "class", "register"] | None = ...,
    precision: Literal["auto", "float32"] = ...,
    max_norm_ratio: float | str | None = ...,
    seed: int | str = ...,
    held_out_tokens: int | str = ...,
    transcode: bool = ...,
    input_layer: int | str | PathLike[str] | None = ...,
    cross_layer: bool = ...,
    crosscode: bool = ...,
    dimensions: int | str = ...,
    features: int | str = ...,
    active: float | str = ...,
    zipf: float | str = ...,
    correlation: float | str = ...,
    hierarchy: float | str = ...,
    noise: float | str = ...,
    anisotropy: float | str = ...,
    synthetic: bool = ...,
    data_seed: int | str | None = ...,
    snapshots: Sequence[int | str] | int | str = ...,
    log_to: Sequence[Literal["tensorboard", "wandb"]] | Literal["tensorboard", "wandb"] = ...,
    checkpoint_seconds: float | str = ...,
) -> list[TrainResult]:
    """Train several SAEs. Those with the same data, data seed, batch size and length share one pass."""
