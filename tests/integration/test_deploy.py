"""The cluster files against their schemas. Nothing is launched."""

import gzip
import json
from importlib.resources import files

import jsonschema
import yaml

from tests.conftest import ROOT


def test_cluster_yaml_matches_the_autoscaler_schema():
    config = yaml.safe_load((ROOT / "cluster.yaml").read_text())
    jsonschema.validate(config, json.loads((files("ray.autoscaler") / "ray-schema.json").read_text()))
    node_types = config["available_node_types"]
    assert [node_types[name]["min_workers"] for name in ("cpu", "gpu")] == [0, 0]
    assert config["max_workers"] == node_types["cpu"]["max_workers"] + node_types["gpu"]["max_workers"]
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]


def test_cluster_yaml_mounts_what_the_docker_image_copies():
    mounts = yaml.safe_load((ROOT / "cluster.yaml").read_text())["file_mounts"]
    copy_commands = [line.split() for line in (ROOT / "deploy/Dockerfile").read_text().splitlines() if "COPY" in line]
    expected = {f"~/project/{name}": f"./{name}" for _, *names, _ in copy_commands for name in names}
    assert {target: source for target, source in mounts.items() if target.startswith("~/project")} == expected


def forbid_unknown_keys(schema):
    """Kubernetes silently drops unknown keys, so a misspelt key must fail here."""
    if not isinstance(schema, dict):
        return schema
    strict_schema = {key: forbid_unknown_keys(value) for key, value in schema.items()}
    if strict_schema.get("type") == "object" and "properties" in strict_schema:
        strict_schema.setdefault("additionalProperties", False)
    return strict_schema


def test_rayjob_matches_the_kuberay_schema_and_declares_its_worker_groups(dataset_directory):
    definition_path = dataset_directory / "kuberay/ray.io_rayjobs.yaml.gz"
    definition = yaml.load(gzip.decompress(definition_path.read_bytes()), yaml.CSafeLoader)
    v1_definition = next(version for version in definition["spec"]["versions"] if version["name"] == "v1")
    schema = v1_definition["schema"]["openAPIV3Schema"]
    job = yaml.safe_load((ROOT / "deploy/rayjob.yaml").read_text())
    validator = jsonschema.Draft7Validator(forbid_unknown_keys(schema))
    validator.validate(job)
    spec = job["spec"]["rayClusterSpec"]
    head_container = spec["headGroupSpec"]["template"]["spec"]["containers"][0]
    declared_node_types = yaml.safe_load(head_container["env"][0]["value"])
    for node_type, group in zip(declared_node_types, spec["workerGroupSpecs"], strict=True):
        limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
        assert node_type["CPU"] == int(limits["cpu"])
        assert node_type.get("GPU", 0) == int(limits.get("nvidia.com/gpu", 0))
        assert node_type["max_workers"] == group["maxReplicas"]
    spec["enableAutoscaling"] = True
    assert not validator.is_valid(job)
