"""The `export` section."""

import dataclasses

from rerank_ray.settings import Section, setting


@dataclasses.dataclass(kw_only=True)
class ExportSettings(Section):
    model: str = setting("trained", "`trained`, a Hub id or a directory.")
