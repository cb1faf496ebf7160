"""A model that a recipe names: its kind, its fingerprint inputs, and how a worker loads it."""

import dataclasses
from collections.abc import Iterable, Sequence
from functools import cached_property
from importlib.util import find_spec
from typing import Any

from rerank_ray.errors import UserError
from rerank_ray.inference.settings import ModelSettings, RetrieverSettings
from rerank_ray.model.layout import check_label_count
from rerank_ray.model.prompts import ScoringPrompt, resolve_monot5_prompt
from rerank_ray.model.protocols import LoadedModel
from rerank_ray.runtime.model_lookup import TRAINED, cite_setting, find_model
from rerank_ray.runtime.stage import Context, ModelCheck
from rerank_ray.storage.model_features import list_scoring_features
from rerank_ray.storage.model_source import check_pair_encoder, check_tokenizer


class ModelSpec:
    """Holds no weights, so it is cheap to send to workers."""

    def __init__(self, recipe_key: str, settings: ModelSettings, context: Context) -> None:
        self.recipe_key = recipe_key
        self.settings = settings
        self.precision = settings.precision or context.precision
        prompt = ScoringPrompt(tuple(settings.prompt), tuple(settings.tokens), settings.instruction)
        source = find_model(settings.name, recipe_key, context, settings.revision, prompt)
        self.source = dataclasses.replace(source, kind_setting=settings.kind)

    def get_fingerprint_inputs(self) -> dict[str, object]:
        """Return everything that determines a score, other than the text."""
        resolved_settings = {"name": self.source.version, "revision": None, "precision": self.precision}
        return self.settings.get_fingerprint_values() | resolved_settings | self._loading_features

    @cached_property
    def _loading_features(self) -> dict[str, list[str]]:
        if self.settings.name == TRAINED:  # its version covers them, and its files may not exist yet
            return {}
        return list_scoring_features(self.source)

    def validate(self) -> None:
        """Raise UserError if the model's files or kind do not support its settings."""
        if self.kind != "classifier" and self.precision in ("int8", "fp8"):
            raise UserError(
                f"{self.recipe_key}: precision {self.precision} requires a cross-encoder of kind classifier, "
                f"but the model's kind is {self.kind}"
            )
        if self.uses_approximate_index and not find_spec("faiss"):
            raise UserError(f"{self.recipe_key}: `index: approximate` needs faiss: pip install 'rerank-ray[faiss]'")
        if self.settings.name != TRAINED:
            with cite_setting(self.recipe_key):
                self.source.check_config(self.settings.max_length)

    def check_tokenizer(self) -> None:
        """Like `validate`, but loads everything except the weights."""
        if self.settings.name != TRAINED:
            with cite_setting(self.recipe_key):
                self._load_tokenizer()

    def _load_tokenizer(self) -> None:
        max_length = self.settings.max_length
        layout = self.source.read_layout()
        if self.kind == "monot5":
            from rerank_ray.model.monot5 import load_monot5_tokenizer

            options = self.source.get_loading_options(weights=False)
            load_monot5_tokenizer(prompt=self._resolve_monot5_prompt(), max_length=max_length, **options)
        elif self.kind != "embedding":
            if layout.kind == "classifier" and not layout.is_module_stack:
                check_label_count(layout.label_count, self.source.location)
            check_pair_encoder(self.source, max_length)
        elif layout.module_classes[:1] in ([], ["Transformer"]):
            check_tokenizer(self.source, max_length)

    @cached_property
    def kind(self) -> str:
        """The `kind` setting, or else the kind inferred from the model's files."""
        if self.settings.kind:
            return self.settings.kind
        if self.settings.name == TRAINED:
            return "classifier"  # or a causal model with a saved template, which loads in the same way
        self.source.check_config()
        if kind := self.source.read_layout().kind:
            return kind
        raise UserError(
            f"{self.recipe_key}: {self.settings.name} is not a trained reranker or a sentence-transformers model. "
            "Train it first, or set `kind: embedding` to use the mean of its token vectors."
        )

    @property
    def uses_approximate_index(self) -> bool:
        return isinstance(self.settings, RetrieverSettings) and self.settings.index == "approximate"

    def shares_query_prefixes(self) -> bool:
        """Return whether pairs are cheaper beside others of their query. For `trained`, the files must exist."""
        return self.source.read_layout().kind == "causal"

    def _resolve_monot5_prompt(self) -> ScoringPrompt:
        model_type = self.source.read_json("config.json")["model_type"]
        return resolve_monot5_prompt(self.source.prompt, self.settings.name, model_type)

    def load_model(self) -> LoadedModel:
        settings = self.settings
        options: dict[str, Any] = self.source.get_loading_options() | {
            "precision": self.precision,
            "max_length": settings.max_length,
        }
        if self.kind == "embedding":
            from rerank_ray.model.embedder import Embedder

            return Embedder(query_prefix=settings.query_prefix, passage_prefix=settings.passage_prefix, **options)
        if self.kind == "monot5":
            from rerank_ray.model.monot5 import MonoT5Reranker

            return MonoT5Reranker(prompt=self._resolve_monot5_prompt(), **options)
        from rerank_ray.model.reranker import Reranker

        prompt = self.source.resolve_prompt()
        return Reranker(
            kind=settings.kind, prompt=prompt.parts, tokens=prompt.tokens, instruction=prompt.instruction, **options
        )


class BM25Spec:
    """BM25, where a recipe accepts it in place of a model."""

    def get_fingerprint_inputs(self) -> None:
        """BM25 has no settings. Stored fingerprints represent it as null."""


type ScorerSpec = ModelSpec | BM25Spec


def list_tokenizer_checks(models: Iterable[object]) -> list[ModelCheck]:
    """Return the checks of the local models among `models`."""
    return [model.check_tokenizer for model in models if isinstance(model, ModelSpec)]


def make_scorer_specs(recipe_key: str, scorer_settings: Sequence[ModelSettings], context: Context) -> list[ScorerSpec]:
    return [
        BM25Spec() if settings.is_bm25 else ModelSpec(recipe_key, settings, context) for settings in scorer_settings
    ]
