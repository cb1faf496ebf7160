"""Find, check and prepare the model that training starts from. Importing this module does not load torch."""

import math
import tempfile
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np

from rerank_ray.errors import UserError
from rerank_ray.model.tokenization import load_pretrained
from rerank_ray.runtime.model_lookup import cite_setting, find_model
from rerank_ray.runtime.stage import Context
from rerank_ray.storage import filesystem
from rerank_ray.storage.model_source import ModelSource, check_pair_encoder
from rerank_ray.train.settings import MAX_DEFAULT_LENGTH, TrainSettings

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

    from rerank_ray.model.reranker_loader import RerankerLoader


def find_starting_model(settings: TrainSettings, context: Context) -> ModelSource:
    return find_model(settings.model, "train.model", context, settings.revision, settings.get_scoring_prompt())


def check_starting_model(source: ModelSource, settings: TrainSettings) -> None:
    """Raise UserError if `settings` cannot train the model."""
    if settings.lora and not find_spec("peft"):
        raise UserError("train.lora needs the 'lora' extra: pip install '.[lora]'")
    with cite_setting("train.model"):
        source.check_config(settings.max_length)


def check_student_tokenizer(source: ModelSource, settings: TrainSettings) -> None:
    """Like `check_starting_model`, but loads everything except the weights."""
    with cite_setting("train.model"):
        check_pair_encoder(source, settings.max_length)
    if settings.layers:
        _check_layer_count(source, settings.layers)


def create_student_loader(source: ModelSource, max_length: int | None, *, weights: bool = True) -> RerankerLoader:
    return source.create_loader(weights=weights, max_length=max_length, default_limit=MAX_DEFAULT_LENGTH)


def _load_text_config(source: ModelSource) -> PreTrainedConfig:
    from transformers import AutoConfig

    return load_pretrained(AutoConfig, **source.get_loading_options(weights=False)).get_text_config()


def _check_layer_count(source: ModelSource, kept_count: int) -> None:
    layer_count = _load_text_config(source).num_hidden_layers
    if kept_count > layer_count:
        raise UserError(f"train.layers is {kept_count}, but {source.location} has only {layer_count} layers")


def estimate_parameter_count(source: ModelSource) -> int:
    """Return the approximate size of the layers from the configuration, without loading weights."""
    config = _load_text_config(source)
    return 12 * config.num_hidden_layers * config.hidden_size**2


def select_layer_indices(layer_count: int, kept_count: int, period: int = 1) -> list[int]:
    """Return evenly spaced groups of `period` consecutive layers. The last group may be shorter."""
    group_count = math.ceil(kept_count / period)
    last_group_size = kept_count - (group_count - 1) * period
    group_indices = np.linspace(0, (layer_count - last_group_size) // period, group_count).round().astype(int)
    return (group_indices[:, None] * period + np.arange(period)).ravel()[:kept_count].tolist()


def _find_period(layer_types: list[str]) -> int:
    return next(period for period in range(1, len(layer_types) + 2) if layer_types[period:] == layer_types[:-period])


def write_reduced_model(source: ModelSource, kept_count: int, seed: int, output_directory: str) -> None:
    """Save a copy of the model with `kept_count` of its layers."""
    import torch
    from torch import nn

    _check_layer_count(source, kept_count)
    loader = source.create_loader()
    torch.manual_seed(seed)  # for weights that the model lacks, such as a pooler
    reranker = loader.load_weights_for_training()
    model = reranker.model
    config = model.config
    layer_count = config.num_hidden_layers
    stack_names = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and len(module) == layer_count
    ]
    if len(stack_names) != 1:
        raise UserError(f"train.layers needs a model with one stack of layers, which {source.location} is not")

    layer_types = getattr(config, "layer_types", None) or []
    # Servers describe alternating attention by its period, so the pattern must stay periodic.
    layer_indices = select_layer_indices(layer_count, kept_count, _find_period(layer_types))
    layers = model.get_submodule(stack_names[0])
    model.set_submodule(stack_names[0], nn.ModuleList(layers.get_submodule(str(index)) for index in layer_indices))
    config.num_hidden_layers = kept_count
    if layer_types:
        config.layer_types = [layer_types[index] for index in layer_indices]
    with tempfile.TemporaryDirectory() as temporary_directory:
        if reranker.has_pretrained_head:
            loader.save(reranker, temporary_directory)
        else:  # a head that was only just initialized must not look pretrained
            model.base_model.save_pretrained(temporary_directory)
            loader.load_plain_tokenizer().save_pretrained(temporary_directory)
        for file_name in filesystem.list_files_recursively(temporary_directory):
            filesystem.copy_file(f"{temporary_directory}/{file_name}", f"{output_directory}/{file_name}")
