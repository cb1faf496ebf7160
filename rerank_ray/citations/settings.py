"""The `citations` section."""

import dataclasses

from rerank_ray.formats.settings import TableOptions
from rerank_ray.settings import REQUIRED, setting


@dataclasses.dataclass(kw_only=True)
class CitationSettings(TableOptions):
    papers: str = setting(REQUIRED, "A table of id, title, abstract, year or date, subjects and references.")
    queries: int = setting(5000, "The number of papers to sample as benchmark queries.", low=1)
    positives: int = setting(5, "The maximum number of references per query.", low=1, high=1000)
    negatives: int = setting(50, "The maximum per query from each of the three sampling strategies.", low=1, high=3000)
    training_queries: int = setting(
        0, "The number of other papers to sample for `benchmark_train/`, a collection for `distill`.", low=0
    )
    list_separator: str = setting(";", "Separates the subjects or references in one cell of a CSV file.")
