"""Choose the models and the training settings that `init` writes."""

from collections.abc import Mapping
from typing import NamedTuple

from rerank_ray.distill.settings import SUFFICIENT_QUERY_COUNT
from rerank_ray.runtime.model_lookup import find_model
from rerank_ray.runtime.stage import Context
from rerank_ray.scaffold.input_detection import DetectedInput, InputType, RecipeSettings
from rerank_ray.storage.output_directory import OutputDirectory

MAX_SMALL_HIDDEN_SIZE = 256  # up to here, a model trains on 512 tokens in minutes on a CPU
NEW_RERANKER_GENERATED_QUERY_COUNT = 10_000


class DefaultModels(NamedTuple):
    fast_reranker: str
    accurate_reranker: str
    embedder: str


ENGLISH_MODELS = DefaultModels(
    fast_reranker="cross-encoder/ms-marco-TinyBERT-L2-v2",
    accurate_reranker="cross-encoder/ms-marco-MiniLM-L6-v2",
    embedder="sentence-transformers/all-MiniLM-L6-v2",
)
MULTILINGUAL_MODELS = DefaultModels(
    fast_reranker="cross-encoder/mmarco-mMiniLMv2-L12-H384-v1",
    accurate_reranker="BAAI/bge-reranker-v2-m3",
    embedder="sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
)


class Student(NamedTuple):
    name: str
    is_reranker: bool
    is_small: bool


class TrainingPlan(NamedTuple):
    student: Student
    collections: dict[str, RecipeSettings]  # of `distill`
    teacher: list[str] | None
    has_judgments: bool  # in `collections`


def inspect_model(name: str) -> Student:
    """Read the model's configuration. Raise UserError if there is no such model."""
    context = Context(OutputDirectory(""), seed=0, precision="", trust_remote_code=False)
    source = find_model(name, "--model", context)
    hidden_size = (source.read_json("config.json") or {}).get("hidden_size")
    return Student(name, source.is_reranker(), bool(hidden_size and hidden_size <= MAX_SMALL_HIDDEN_SIZE))


def _has_sufficient_judgments(detected: DetectedInput) -> bool:
    """A judgment of a whole document does not identify the relevant passage, so `distill` does not use it."""
    return detected.training_query_count >= SUFFICIENT_QUERY_COUNT and not detected.has_chunked_documents


def plan_training(
    inputs: Mapping[str, DetectedInput], models: DefaultModels, student: Student | None
) -> TrainingPlan | None:
    """Return None if no input has training data. `student` is the model that the user named."""
    documents = {name: item.settings for name, item in inputs.items() if item.input_type is InputType.DOCUMENTS}
    judged_inputs = {name: item for name, item in inputs.items() if item.training_query_count}
    collections = documents | {name: item.settings | {"split": "train"} for name, item in judged_inputs.items()}
    has_sources = any(item.input_type is InputType.SOURCE for item in inputs.values())
    if not (collections or has_sources):
        return None
    is_english = models is ENGLISH_MODELS
    if student is None:
        # Collections give many more pairs than a table does, so their default is the faster model.
        name = models.accurate_reranker if is_english and not collections else models.fast_reranker
        student = Student(name, is_reranker=True, is_small=name == ENGLISH_MODELS.fast_reranker)

    teacher: list[str] | None = None
    if not student.is_reranker:
        # Labels alone are too few to teach ranking from the start.
        teacher = [models.accurate_reranker]
        if has_sources:
            collections["curated"] = {"path": "dataset/train"}
        generated_count = NEW_RERANKER_GENERATED_QUERY_COUNT // len(collections)
        collections = {name: settings | {"made_queries": generated_count} for name, settings in collections.items()}
    elif documents or not all(map(_has_sufficient_judgments, judged_inputs.values())):
        # The multilingual embedder was trained on paraphrases, not for retrieval.
        teacher = [student.name, models.embedder, "bm25"] if is_english else [student.name, "bm25"]
    return TrainingPlan(student, collections, teacher, has_judgments=bool(judged_inputs))
