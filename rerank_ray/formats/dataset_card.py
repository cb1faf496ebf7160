"""The YAML header of a Hugging Face dataset card."""


def make_card_config(config_name: str, data_files: list[dict[str, str]], fingerprint: str) -> dict[str, object]:
    """Return one entry of the header's `configs`.

    `load_dataset` caches a local directory by its name and this header, not by its files. Without `fingerprint` it
    would return the rows of an earlier run.
    """
    return {"config_name": config_name, "description": f"fingerprint {fingerprint}", "data_files": data_files}
