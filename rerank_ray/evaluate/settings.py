"""The `evaluate` section."""

import dataclasses
from collections.abc import Iterator

from rerank_ray.formats.settings import MAX_CANDIDATES_PER_QUERY, CollectionSettings
from rerank_ray.inference.settings import ModelSettings, RetrieverSettings
from rerank_ray.settings import Section, setting

# Names of systems.
FIRST_STAGE = "first_stage"
BASE = "base"  # the model before training
BLENDED = "blended"  # a model's scores blended with the first stage's, by the weight saved with the model
BASELINE = "baseline"  # a model or run file that only `evaluate.baseline` names

DEPTHS = (10, 20, 50, 100)  # reranking depths at which quality and latency are reported


@dataclasses.dataclass(kw_only=True)
class EvaluationSetSettings(CollectionSettings):
    retriever: list[RetrieverSettings] = setting(
        list, "`bm25`, an embedding model, or a list to fuse. Default: the set's own candidates, else `bm25`."
    )
    depth: int = setting(
        100, "Candidates for each query, from a retriever or a run file.", low=1, high=MAX_CANDIDATES_PER_QUERY
    )
    metric: str = setting(
        "ndcg_at_10",
        "The main score, on which systems are compared.",
        choices=(*(f"{name}_at_{k}" for name in ("ndcg", "map", "mrr", "recall") for k in (10, 100, 1000)),),
    )
    mteb_languages: list[str] = setting(list, "For the MTEB result file, such as `rus-Cyrl`.")

    def iter_validation_errors(self) -> Iterator[str]:
        yield from super().iter_validation_errors()
        if self.run and self.retriever:
            yield "give run or retriever, not both"


@dataclasses.dataclass(kw_only=True)
class EvaluateSettings(Section):
    sets: dict[str, EvaluationSetSettings] = setting(
        dict, "The evaluation sets, by name. Default: the held-out questions of each `qa`, `lists` and `clicks` source."
    )
    models: dict[str, ModelSettings | None] = setting(
        dict,
        "The models, by name. Training adds `trained`, `base` and `teacher`; `null` excludes either of the last two.",
    )
    baseline: ModelSettings | None = setting(
        None,
        "The system to beat: one of them by name, a model or a TREC run file. Default: `base`, else `first_stage`.",
    )
    judge: ModelSettings | None = setting(
        None, "A `chat_api` endpoint that [grades](evaluation.md#a-judge) the unjudged passages in each top ten."
    )
    latency_queries: int | None = setting(
        None, "Queries to time one by one. Default: 3 to 50, by the set's size.", low=0
    )
    workers: int | None = setting(None, "Default: one per GPU that the cluster can grow to, else one per CPU.", low=1)

    @property
    def baseline_name(self) -> str | None:
        """The name of `baseline`, unless it has other keys, with which it can only be a model."""
        if self.baseline and self.baseline == ModelSettings(name=self.baseline.name):
            return self.baseline.name
        return None

    def iter_validation_errors(self) -> Iterator[str]:
        if not self.sets:
            yield (
                "sets is empty, and curate has no qa, lists or clicks source whose questions could be held out, "
                "nor distill a query_generator"
            )
        if self.judge and self.judge.kind != "chat_api":
            yield "judge must be an endpoint with `kind: chat_api`"
        if BASELINE in self.models and self.baseline and self.baseline_name not in (FIRST_STAGE, BASE, *self.models):
            yield f"the model named `{BASELINE}` needs another name, since evaluate.baseline names another system"
        trained_model = self.models.get("trained", ModelSettings(name="trained"))
        if self.models.keys() & {FIRST_STAGE, BLENDED} or trained_model is None or trained_model.name != "trained":
            yield f"`{FIRST_STAGE}`, `{BLENDED}` and `trained` are reserved names; give the model another name"
