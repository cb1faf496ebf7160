"""A local instruction model as the query generator, run on the actor pool.

The stage creates its spec at start-up, so Ray and torch are imported inside the functions that need them.
"""

import functools
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from rerank_ray.errors import UserError
from rerank_ray.inference.answer_cache import TEXT_FIELD, AnswerCache, AnswerWriter
from rerank_ray.inference.cost import TeacherCost
from rerank_ray.inference.pairs import IndexedPairs
from rerank_ray.inference.prompts import GENERATION_PROMPT
from rerank_ray.inference.settings import ModelSettings
from rerank_ray.runtime.model_lookup import find_model
from rerank_ray.runtime.stage import Context
from rerank_ray.runtime.worker_request import WorkerRequest

if TYPE_CHECKING:
    from rerank_ray.inference.text_generator import TextGenerator

# Progress is reported per task, and a prompt takes seconds on a CPU.
MIN_PROMPTS_PER_TASK = 32
MAX_TASK_COUNT = 1000


class LocalGeneratorSpec:
    kind = "generator"

    def __init__(self, recipe_key: str, settings: ModelSettings, context: Context, cache_directory: str) -> None:
        self.recipe_key = recipe_key
        self.settings = settings
        self._precision = settings.precision or context.precision
        self._source = find_model(settings.name, recipe_key, context, settings.revision)
        self._cache = AnswerCache(cache_directory, self.get_fingerprint_inputs(), settings.name, TEXT_FIELD)

    def get_fingerprint_inputs(self) -> dict[str, object]:
        return {
            "name": self._source.version,
            "precision": self._precision,
            "max_length": self.settings.max_length,
            "prompt": GENERATION_PROMPT,
        }

    def validate(self) -> None:
        self._source.check_config(self.settings.max_length)
        architecture = "".join(self._source.read_json("config.json").get("architectures") or ())
        if not architecture.endswith(("ConditionalGeneration", "CausalLM", "LMHeadModel")):
            raise UserError(
                f"{self.recipe_key}: {self.settings.name} cannot write text; expected an instruction model, "
                "such as google/flan-t5-base"
            )
        if self._precision in ("int8", "fp8"):
            raise UserError(
                f"{self.recipe_key}: precision {self._precision} requires a cross-encoder of kind classifier"
            )

    def load_model(self) -> TextGenerator:
        from rerank_ray.inference.text_generator import TextGenerator

        return TextGenerator(self._source.get_loading_options(), self._precision, self.settings.max_length)

    def generate_replies(
        self, prompts: IndexedPairs, keys: np.ndarray, progress_label: str, worker_request: WorkerRequest
    ) -> tuple[pa.Array, TeacherCost]:
        """Return the reply to each pair of an instruction and a passage, and the cost. Cached ones are reused."""
        from rerank_ray.inference.worker_pool import InferenceTask, run_inference

        self._cache.write_description()
        miss_indices = np.flatnonzero(self._cache.look_up_answers(keys).is_miss)
        task_size = max(MIN_PROMPTS_PER_TASK, len(miss_indices) // MAX_TASK_COUNT)
        inference_tasks = [
            InferenceTask(
                functools.partial(_generate_and_write, prompts.select(rows), keys[rows], self._cache), len(rows)
            )
            for rows in np.split(miss_indices, range(0, len(miss_indices), task_size))[1:]
        ]
        results = run_inference(self, inference_tasks, progress_label, "prompts", worker_request)
        cost = TeacherCost(
            scored=len(miss_indices),
            reused=len(keys) - len(miss_indices),
            seconds=sum(result.elapsed_seconds for result in results),
            cut_short=sum(result.truncated_count for result in results),
        )
        return self._cache.look_up_answers(keys).values, cost


def _generate_and_write(prompts: IndexedPairs, keys: np.ndarray, cache: AnswerCache, model: TextGenerator) -> None:
    instructions = prompts.queries.take(prompts.query_rows).to_pylist()
    passages = prompts.documents.take(prompts.document_rows).to_pylist()
    with AnswerWriter(cache) as writer:
        for rows, replies in model.iter_replies(instructions, passages, seed=int(keys[0, 0] ^ keys[0, 1])):
            writer.add_answers(keys[rows], replies)
