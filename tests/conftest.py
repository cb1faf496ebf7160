import os
import socket
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from rerank_ray.runtime.cluster import connect_ray

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
os.environ.pop("RAY_ADDRESS", None)
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported; its kernels then run on NumPy
with socket.create_server(("127.0.0.1", 0)) as _probe:
    S3_PORT = _probe.getsockname()[1]
# Before Ray starts, so that its workers also use only the tests' S3 server.
os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_ENDPOINT_URL=f"http://127.0.0.1:{S3_PORT}")
os.environ.update(AWS_ACCESS_KEY_ID="test", AWS_SECRET_ACCESS_KEY="test", AWS_DEFAULT_REGION="us-east-1")

ROOT = Path(__file__).parent.parent
TINY_MODEL_SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}


@pytest.fixture(scope="session")
def cluster():
    """A Ray instance with two CPUs on loopback, shared by all tests."""
    os.environ["PYTHONPATH"] = str(ROOT)  # workers unpickle functions from the tests
    with connect_ray(cpus=2):
        yield


@pytest.fixture(scope="session")
def bucket():
    import fsspec
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", S3_PORT, verbose=False)
    server.start()
    fsspec.filesystem("s3").mkdir("bucket")
    yield "s3://bucket"
    server.stop()


@pytest.fixture(scope="session")
def dataset_directory():
    directory = Path(os.environ.get("RERANK_RAY_DATA", ROOT.parent / "shared/data"))
    if not directory.is_dir():
        pytest.skip(f"the public datasets are not in {directory}; set RERANK_RAY_DATA to their directory")
    return directory


@pytest.fixture(scope="session")
def make_tiny_model(tmp_path_factory):
    """A cached factory that saves a tiny reranker, with random weights and a real tokenizer, and returns its path."""
    from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

    model_directories = {}

    def make_model(model_type="bert", constant=False, **config_overrides):
        cache_key = repr((model_type, constant, config_overrides))
        if cache_key in model_directories:
            return model_directories[cache_key]

        if model_type in ("roberta", "xlm-roberta", "modernbert"):
            tokenizer = AutoTokenizer.from_pretrained("FacebookAI/roberta-base")
        else:
            tokenizer = AutoTokenizer.from_pretrained("google/bert_uncased_L-2_H-128_A-2")
        config_defaults = TINY_MODEL_SHAPE | {
            "vocab_size": len(tokenizer),
            "pad_token_id": tokenizer.pad_token_id,
            "initializer_range": 0.2,
            "max_position_embeddings": 130,
            "num_labels": 1,
        }
        if model_type == "modernbert":
            config_defaults |= {"local_attention": 8, "global_attn_every_n_layers": 2, "num_hidden_layers": 3}
            config_defaults |= {"bos_token_id": 0, "cls_token_id": 0, "eos_token_id": 2, "sep_token_id": 2}
        torch.manual_seed(0)
        config = AutoConfig.for_model(model_type, **config_defaults | config_overrides)
        model = AutoModelForSequenceClassification.from_config(config)
        if constant:
            model.classifier.weight.data.zero_()
        model_directory = str(tmp_path_factory.mktemp(model_type))
        model.save_pretrained(model_directory)
        tokenizer.save_pretrained(model_directory)
        model_directories[cache_key] = model_directory
        return model_directory

    return make_model
