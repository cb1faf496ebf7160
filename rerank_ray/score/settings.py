"""The `score` section."""

import dataclasses

from rerank_ray.formats.settings import TableOptions
from rerank_ray.inference.settings import ModelSettings
from rerank_ray.settings import REQUIRED, setting


@dataclasses.dataclass(kw_only=True)
class ScoreSettings(TableOptions):
    path: str = setting(REQUIRED, "A table of pairs: a file, directory, glob or URL, or `dataset/test`.")
    model: ModelSettings = setting(lambda: ModelSettings(name="trained"), "Default: `trained`.")
    max_rows: int | None = setting(None, "Score only the first `max_rows` rows.", low=1)
    workers: int | None = setting(None, "Default: one per GPU that the cluster can grow to, else one per CPU.", low=1)
