from rerank_ray.storage import filesystem
from rerank_ray.storage.output_directory import StageResult


def publish_files(output, fingerprint, paths):
    """Publish `paths` for a stage named "stage". The content of each file is `fingerprint`."""
    directories = output.prepare_stage_directories("stage", fingerprint)
    for path in paths:
        filesystem.write_text(f"{directories.staging_directory}/{path}", fingerprint)
    output.publish("stage", fingerprint, StageResult(paths, {}))
