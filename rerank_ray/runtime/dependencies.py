"""Track which published outputs used a stage that is not reproducible.

Such a stage can write different files under the same fingerprint, so the fingerprints of its dependents do not show
that they are out of date.
"""

from collections.abc import Iterable

from rerank_ray.runtime.stage import Stage
from rerank_ray.storage.output_directory import Manifest, OutputDirectory

# By stage name, the key under which a dependent's summary stores that stage's fingerprint. The same recipe trains
# different weights on other workers or hardware.
SUMMARY_KEYS = {"train": "trained"}


def make_summary_entries(stage: Stage, output: OutputDirectory) -> dict[str, str]:
    """Return the published fingerprint of each stage in `stage.depends_on`, by its summary key."""
    return {SUMMARY_KEYS[name]: output.read_manifest(name).fingerprint for name in stage.depends_on}


def read_dependencies(manifest: Manifest) -> dict[str, str]:
    """Return the fingerprints that `make_summary_entries` recorded, by stage name."""
    return {name: manifest.summary[key] for name, key in SUMMARY_KEYS.items() if key in manifest.summary}


def has_current_dependencies(manifest: Manifest, output: OutputDirectory) -> bool:
    """Return whether each dependency in `manifest` is still published with the recorded fingerprint."""
    for name, fingerprint in read_dependencies(manifest).items():
        dependency_manifest = output.find_manifest(name)
        if dependency_manifest is None or dependency_manifest.fingerprint != fingerprint:
            return False
    return True


def expire_dependents(stage: Stage, stage_names: Iterable[str], output: OutputDirectory) -> None:
    """Expire those of `stage_names` that depend on `stage`, if it is about to repeat with an unchanged fingerprint."""
    previous_manifest = output.find_manifest(stage.name)
    if previous_manifest is None or previous_manifest.fingerprint != stage.fingerprint:
        return
    for name in stage_names:
        manifest = output.find_manifest(name)
        if manifest and stage.name in read_dependencies(manifest):
            output.expire_stage(name)
