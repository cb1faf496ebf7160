"""The recipe settings of a model that scores or embeds."""

import dataclasses
import re
from collections.abc import Iterator
from typing import Any

from rerank_ray.model.prompts import ScoringPrompt
from rerank_ray.settings import REQUIRED, Section, setting

ENDPOINT_KINDS = ("chat_api", "rerank_api")
MODEL_KINDS = ("classifier", "embedding", "monot5", "causal", *ENDPOINT_KINDS)
_LOCAL_KEYS = ("max_length", "precision", "query_prefix", "passage_prefix", "tokens", "prompt")
_ENDPOINT_KEYS = (
    "base_url",
    "api_key_env",
    "dialect",
    "concurrency",
    "max_requests",
    "max_retries",
    "timeout_seconds",
    "max_characters",
    "request_options",
)


@dataclasses.dataclass(kw_only=True)
class ModelSettings(Section):
    SHORTHAND = "name"

    name: str = setting(REQUIRED, "A Hub id, a directory, `trained`, or the name that an endpoint knows.")
    kind: str | None = setting(None, "Default: inferred from the model's files.", choices=MODEL_KINDS)
    revision: str | None = setting(None, "A Hub model's revision. For an endpoint, a new one bypasses the cache.")
    max_length: int | None = setting(None, "The maximum tokens per input. Default: the model's limit.", low=8)
    precision: str | None = setting(
        None,
        "Overrides the recipe's. For a `classifier`, `int8` is for CPUs and `fp8` for GPUs.",
        choices=("auto", "bf16", "fp16", "fp32", "int8", "fp8"),
    )
    query_prefix: str | None = setting(None, "For `embedding`. Default: the model's own prompt, if it has one.")
    passage_prefix: str | None = setting(None, "For `embedding`. Default: the model's own prompt, if it has one.")
    tokens: list[str] = setting(list, 'For `monot5` and `causal`: false and true, in quotes, as in `["no", "yes"]`.')
    instruction: str | None = setting(None, "For `causal` and `chat_api`. Default: one about search.")
    prompt: list[str] = setting(list, "For `monot5` and `causal`: prefix, body with `{query}` and `{passage}`, suffix.")
    base_url: str | None = setting(None, "The address of an [endpoint](endpoints.md).", omit_default=True)
    api_key_env: str | None = setting(
        None, "The environment variable that holds the endpoint's key. Default: no key.", omit_default=True
    )
    dialect: str = setting(
        "cohere",
        "For `rerank_api`. Jina, vLLM and llama.cpp use Cohere's.",
        choices=("cohere", "tei"),
        omit_default=True,
    )
    concurrency: int = setting(
        8, "The maximum requests in flight, over the whole cluster.", low=1, high=1000, omit_default=True
    )
    max_requests: int | None = setting(
        None, "The maximum requests in one run, including retries. Default: no limit.", low=0, omit_default=True
    )
    max_retries: int = setting(12, "For each request, after a 429, a 5xx or a timeout.", low=0, omit_default=True)
    timeout_seconds: float = setting(120.0, "For each attempt at a request.", low=0.01, omit_default=True)
    max_characters: int = setting(
        8000, "A longer query or passage is truncated before it is sent.", low=100, omit_default=True
    )
    request_options: dict[str, Any] = setting(
        dict, "Fields to add to each request's JSON body; `null` removes one.", omit_default=True
    )

    @property
    def is_endpoint(self) -> bool:
        return self.kind in ENDPOINT_KINDS

    @property
    def is_bm25(self) -> bool:
        return self.name.lower() == "bm25"

    def iter_validation_errors(self) -> Iterator[str]:
        if self.is_endpoint:
            yield from self._iter_endpoint_errors()
        elif keys := self._list_changed_keys(_ENDPOINT_KEYS):
            yield f"{keys[0]} applies only to an endpoint; set `kind: chat_api` or `kind: rerank_api`"
        yield from ScoringPrompt(self.prompt, self.tokens).iter_validation_errors()

    def _iter_endpoint_errors(self) -> Iterator[str]:
        # No message repeats base_url or api_key_env, in which a key may have been pasted.
        if not re.fullmatch(r"https?://(\[[\da-fA-F:]+\]|[\w.-]+)(:\d{1,5})?(/[^\s?#]*)?", self.base_url or ""):
            yield (
                f"kind {self.kind} requires a base_url such as http://localhost:8000/v1, without credentials or a "
                "query string; for a key, set api_key_env"
            )
        if self.api_key_env is not None and not re.fullmatch(r"[A-Z_][A-Z\d_]*", self.api_key_env):
            yield "api_key_env must be the upper-case name of an environment variable, not the key itself"
        if self.is_bm25 or self.name == "trained":
            yield f"the name `{self.name}` is reserved; choose another, and send this one as request_options.model"
        other_kind_key = "dialect" if self.kind == "chat_api" else "instruction"
        if keys := self._list_changed_keys((*_LOCAL_KEYS, other_kind_key)):
            advice = "; set max_characters instead" if keys[0] == "max_length" else ""
            yield f"{keys[0]} does not apply to kind {self.kind}{advice}"

    def _list_changed_keys(self, keys: tuple[str, ...]) -> list[str]:
        defaults = ModelSettings()
        return [key for key in keys if getattr(self, key) != getattr(defaults, key)]


@dataclasses.dataclass(kw_only=True)
class RetrieverSettings(ModelSettings):
    index: str = setting(
        "exact",
        "For an embedding model. `approximate` finds 95% of the hits of a large search, and needs the `faiss` extra.",
        choices=("exact", "approximate"),
        omit_default=True,
    )

    def iter_validation_errors(self) -> Iterator[str]:
        yield from super().iter_validation_errors()
        if self.is_endpoint:
            yield "a retriever is `bm25` or an embedding model, not an endpoint"
        if self.is_bm25 and self.index != "exact":
            yield f"index: {self.index} applies only to an embedding model"
