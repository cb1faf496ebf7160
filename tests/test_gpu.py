"""What only a CUDA device can run. `scripts/check_gpu.sh` runs this file; it needs no Ray."""

import json
import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from rerank_ray import Reranker, UserError
from rerank_ray.model.architectures.layers import GPU_KERNEL_ARCHITECTURES
from rerank_ray.model.backends import get_backend
from rerank_ray.model.backends.cuda.graphs import GraphedForward
from rerank_ray.model.batching import Batch
from rerank_ray.model.cross_encoder import Scorer
from rerank_ray.model.embedder import Embedder
from rerank_ray.model.loading import load_model
from rerank_ray.model.tokenization import PairTokenizer, load_tokenizer
from rerank_ray.storage.model_source import ModelSource
from rerank_ray.train.flat_parameters import FlatScorer
from rerank_ray.train.job import TrainingJob
from rerank_ray.train.settings import LoraSettings, PhaseSettings, TrainSettings
from rerank_ray.train.trainer import Trainer
from tests.support.data import generate_word_pairs
from tests.support.models import ARCHITECTURES, PAIRS
from tests.support.stand_ins import RERANKERS, make_stand_in, predict_with_cross_encoder
from tests.train.shards import write_tokenized_dataset

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")

DEVICE = torch.device("cuda", 0)
MINILM = "cross-encoder/ms-marco-MiniLM-L6-v2"
REFERENCE_OPTIONS = {"dtype": "float32", "use_kernels": False}


def load_reference(name, **options):
    return CrossEncoder(name, activation_fn=torch.nn.Identity(), model_kwargs=dict(REFERENCE_OPTIONS), **options)


def make_pairs(count, seed=0):
    return [pair[:2] for pair in generate_word_pairs(count, seed)]


@pytest.fixture
def captured_graphs(monkeypatch):
    """A list that gets one entry for each CUDA graph that is captured."""
    entries = []
    capture_end = torch.cuda.CUDAGraph.capture_end
    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_end", lambda graph: entries.append(capture_end(graph)))
    return entries


@pytest.mark.parametrize("kind", ["bert", "xlm-roberta", "modernbert"])
def test_packed_attention_agrees_with_transformers(make_tiny_model, kind):
    model_directory = make_tiny_model(kind, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    tokens, _ = PairTokenizer(load_tokenizer(model_directory), 64)(
        *zip(*(pair[:2] for pair in generate_word_pairs(50)), strict=True)
    )
    fast, plain = Scorer(load_model(model_directory)), Scorer(load_model(model_directory), fast=False)
    fast.cast_body(torch.float16)
    logits, gradients = [], []
    for scorer in (fast, plain):
        logits.append(scorer.cuda().train()(Batch.from_tokens(tokens, DEVICE)))
        logits[-1].square().sum().backward()
        gradients.append(torch.cat([parameter.grad.float().flatten() for parameter in scorer.parameters()]))
    torch.testing.assert_close(*logits, atol=0.03, rtol=0)
    assert torch.cosine_similarity(*gradients, dim=0) > 0.999


@pytest.mark.parametrize(("kind", "options"), [*ARCHITECTURES, ("deberta-v2", {})])
def test_scores_match_sentence_transformers(make_tiny_model, kind, options, captured_graphs):
    model = Reranker(make_tiny_model(kind, **options), precision="fp16")
    reference = load_reference(make_tiny_model(kind, **options), max_length=model.max_length)
    # Graphs of growing and shrinking buckets, a replay on other pairs, and several chunks without a graph.
    for pairs in (PAIRS[:1], PAIRS, make_pairs(300), make_pairs(20, 1), make_pairs(20, 2), make_pairs(5000)):
        np.testing.assert_allclose(model.predict(pairs), reference.predict(pairs, batch_size=512), atol=0.03)
    assert bool(captured_graphs) == (kind in GPU_KERNEL_ARCHITECTURES)


@pytest.mark.parametrize("name", RERANKERS)
def test_scores_of_each_layout_match_sentence_transformers(name):
    model = Reranker(make_stand_in(name), precision="fp16")
    for pairs in (PAIRS, make_pairs(300)):
        np.testing.assert_allclose(
            model.predict(pairs), predict_with_cross_encoder(make_stand_in(name), pairs), atol=0.03
        )


@pytest.mark.parametrize("kind", ["bert", "modernbert"])
def test_fp32_scores_match_the_cpu(make_tiny_model, kind):
    scores = [
        Reranker(make_tiny_model(kind), precision="fp32", device=device).predict(PAIRS) for device in ("cuda", "cpu")
    ]
    np.testing.assert_allclose(*scores, atol=1e-4)


@pytest.mark.parametrize("kind", ["bert", "modernbert"])
def test_scoring_without_triton_matches_scoring_with_it(make_tiny_model, kind, monkeypatch):
    expected = Reranker(make_tiny_model(kind), precision="fp16").predict(PAIRS)
    monkeypatch.setattr(get_backend(DEVICE), "_has_triton", False)
    np.testing.assert_allclose(Reranker(make_tiny_model(kind), precision="fp16").predict(PAIRS), expected, atol=0.03)


def test_scores_do_not_depend_on_earlier_or_concurrent_requests(make_tiny_model):
    requests = [make_pairs(count, seed=count) for count in (3, 200, 20, 21, 2500, 90, 1, 400)]
    sequential_model, concurrent_model = Reranker(make_tiny_model()), Reranker(make_tiny_model())
    with torch.inference_mode():
        expected = [sequential_model.predict(pairs).tolist() for pairs in requests]
    with ThreadPoolExecutor(4) as executor:
        actual = [scores.tolist() for scores in executor.map(concurrent_model.predict, requests[::-1] * 3)]
    assert actual == expected[::-1] * 3


def test_reranker_can_be_pickled_after_scoring(make_tiny_model):
    model = Reranker(make_tiny_model())
    expected = model.predict(PAIRS)
    np.testing.assert_allclose(pickle.loads(pickle.dumps(model)).predict(PAIRS), expected, atol=1e-5)


def test_bf16_scores_of_a_trained_model_are_close_to_fp32():
    pairs = make_pairs(200) + PAIRS
    expected = load_reference(MINILM).predict(pairs)
    np.testing.assert_allclose(Reranker(MINILM).predict(pairs), expected, atol=0.2)


@pytest.fixture
def fp8_gpu():
    if not get_backend(DEVICE).supports_quantization("fp8"):
        pytest.skip("this GPU has no FP8")


@pytest.mark.parametrize("apply_gelu", [False, True])
def test_fp8_rows_are_within_rounding_of_their_input(fp8_gpu, apply_gelu):
    from rerank_ray.model.backends.cuda.kernels import quantize_rows

    torch.manual_seed(0)
    values = (torch.randn(37, 1536) * torch.logspace(-3, 3, 37)[:, None]).to(DEVICE, torch.bfloat16)
    values[0] = 0
    expected = torch.nn.functional.gelu(values.float()) if apply_gelu else values.float()
    rows, scales = quantize_rows(values, apply_gelu=apply_gelu)
    assert ((rows.float() * scales - expected).abs() <= expected.abs() / 15 + scales / 500).all()


def test_fp8_keeps_the_ranking_of_a_trained_model(fp8_gpu):
    pairs = make_pairs(150)
    model = Reranker(MINILM, precision="fp8")
    scores = model.predict(pairs)
    assert model.agreement > 0.99
    assert np.corrcoef(scores, Reranker(MINILM, precision="fp32").predict(pairs))[0, 1] > 0.99


@pytest.mark.parametrize("kind", ["modernbert", "deberta-v2"])
def test_fp8_runs_other_architectures(fp8_gpu, make_tiny_model, kind):
    scores = [Reranker(make_tiny_model(kind), precision=precision).predict(PAIRS[:19]) for precision in ("fp8", "fp32")]
    assert np.corrcoef(*scores)[0, 1] > 0.9


def test_fp8_that_degrades_the_ranking_raises_user_error(fp8_gpu, monkeypatch):
    from rerank_ray.model.backends.cuda import fp8, kernels

    def drop_mantissas(*arguments, **options):
        rows, scales = kernels.quantize_rows(*arguments, **options)
        return (rows.view(torch.uint8) & 0xF0).view(rows.dtype), scales

    monkeypatch.setattr(fp8, "quantize_rows", drop_mantissas)
    with pytest.raises(UserError, match="fp8 degrades the ranking"):
        Reranker(MINILM, precision="fp8").predict(make_pairs(150))


@pytest.mark.parametrize("kind", ["bert", "modernbert"])
def test_embeddings_match_sentence_transformers(make_tiny_model, kind):
    texts = [passage for _, passage in make_pairs(9000)]
    expected = SentenceTransformer(make_tiny_model(kind), model_kwargs=dict(REFERENCE_OPTIONS)).encode(
        texts, batch_size=1024, normalize_embeddings=True
    )
    np.testing.assert_allclose(
        Embedder(make_tiny_model(kind), precision="fp16").embed(texts, "passage"), expected, atol=0.01
    )


def test_causal_teacher_matches_the_cpu(make_tiny_model, tmp_path):
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(make_tiny_model("llama"))).save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(make_tiny_model("llama")).save_pretrained(tmp_path)
    options = {"tokens": ("no", "yes"), "precision": "fp32", "prompt": ("", "{query} {passage}", "?")}
    actual = Reranker(tmp_path, **options).predict(PAIRS)
    np.testing.assert_allclose(actual, Reranker(tmp_path, device="cpu", **options).predict(PAIRS), atol=1e-3)


def make_flat_scorer(model_directory, max_graph_tokens):
    scorer = Scorer(load_model(model_directory))
    get_backend(DEVICE).prepare_training(scorer, torch.float16, sharded=False)
    names = [name for name, _ in scorer.named_parameters()]
    flat_scorer = FlatScorer(
        scorer, [names[::2], names[1::2]], lambda forward: GraphedForward(forward, max_graph_tokens)
    )
    flat_scorer.flat_parameters.half()
    return flat_scorer.to(DEVICE).train()


def make_batch(model_directory, pairs):
    tokens, _ = PairTokenizer(load_tokenizer(model_directory), 64)(*zip(*pairs, strict=True))
    return Batch.from_tokens(tokens, DEVICE)


@pytest.mark.parametrize(("kind", "options"), ARCHITECTURES)
def test_graphs_accumulate_the_same_gradients_as_eager_passes(make_tiny_model, kind, options, captured_graphs):
    model_directory = make_tiny_model(kind, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, **options)
    counts = (5, 30, 5, 400, 30, 12)
    batches = [make_batch(model_directory, make_pairs(count, seed)) for seed, count in enumerate(counts)]
    gradients = []
    for max_graph_tokens in (16_384, 0):
        scorer = make_flat_scorer(model_directory, max_graph_tokens)
        for batch in batches:
            scorer(batch).square().mean().backward()
        gradients.append(torch.cat([parameter.grad.float() for parameter in scorer.parameters()]))
    assert len(captured_graphs) >= 6
    assert (gradients[0] - gradients[1]).norm() < 0.01 * gradients[1].norm()


def test_dropout_in_a_graph_depends_on_the_seed_only(make_tiny_model):
    scorer, batch = make_flat_scorer(make_tiny_model(), 16_384), make_batch(make_tiny_model(), PAIRS)
    logits = []
    for seed in (0, 1, 0):  # the first pass also captures
        torch.cuda.manual_seed(seed)
        logits.append(scorer(batch).tolist())
    assert logits[0] == logits[2] != logits[1]


@pytest.fixture(scope="module")
def process_group():
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", NCCL_SOCKET_IFNAME="lo")
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def run_training(model_directory, output_directory, precision="bf16", epochs=4, **settings):
    """Return the result and the exported weights. A second call resumes from the first one's last checkpoint."""
    output_directory.mkdir(exist_ok=True)
    phase = PhaseSettings(batch_size=16, epochs=epochs, learning_rate=5e-3)
    data = write_tokenized_dataset(output_directory, model_directory, [1] * 200, validation_size=40)
    train_settings = TrainSettings(model=model_directory, checkpoint_every=30, **settings)
    job = TrainingJob(
        "pairs", train_settings, phase, ModelSource(model_directory, ""), data, 0, precision, str(output_directory)
    )
    Trainer(job, DEVICE).run()
    return json.loads(Path(job.result_url).read_text()), load_file(output_directory / "model/model.safetensors")


@pytest.mark.parametrize(
    ("kind", "precision", "settings", "uses_graphs"),
    [
        *(
            ("bert", precision, {"zero_stage": stage}, stage < 3)
            for precision in ("bf16", "fp16")
            for stage in range(4)
        ),
        ("bert", "bf16", {"zero_stage": 2, "offload_optimizer": True}, False),
        ("bert", "fp16", {"zero_stage": 2, "offload_optimizer": True}, False),
        ("bert", "bf16", {"activation_checkpointing": True}, False),
        ("bert", "fp32", {}, False),
        ("xlm-roberta", "bf16", {"zero_stage": 2, "micro_batch_tokens": 100}, True),
        ("modernbert", "bf16", {}, True),
        ("modernbert", "bf16", {"zero_stage": 3}, False),
        ("deberta-v2", "bf16", {}, False),
    ],
    ids=str,
)
def test_training_learns_and_resumes(
    process_group, tmp_path, make_tiny_model, captured_graphs, kind, precision, settings, uses_graphs
):
    unbroken, _ = run_training(make_tiny_model(kind), tmp_path, precision, **settings)
    assert (len(captured_graphs) > 1) == uses_graphs  # the check of the export captures one
    resumed, _ = run_training(make_tiny_model(kind), tmp_path, precision, **settings)
    assert resumed["resumed_from"] == [30]
    assert unbroken["best"]["loss"] < 0.5
    assert resumed["best"]["loss"] == pytest.approx(unbroken["best"]["loss"], abs=0.02)
    losses = [[point["loss"] for point in result["curve"]] for result in (resumed, unbroken)]
    np.testing.assert_allclose(*losses, atol=0.01)


@pytest.mark.parametrize(
    ("name", "lora"),
    [("module_stack", False), ("mean_pooled_stack", True), ("logit_score", False), ("logit_score", True)],
)
def test_training_of_each_layout_matches_fp32_training(process_group, tmp_path, name, lora):
    options = {"epochs": 1, "dropout": 0, "lora": LoraSettings() if lora else None}
    results = [run_training(make_stand_in(name), tmp_path / dtype, dtype, **options)[0] for dtype in ("bf16", "fp32")]
    np.testing.assert_allclose(*([point["loss"] for point in result["curve"]] for result in results), atol=0.05)


@pytest.mark.parametrize("stage", [0, 1, 2])
def test_training_in_graphs_moves_the_weights_as_fp32_training_does(process_group, tmp_path, make_tiny_model, stage):
    initial = load_file(f"{make_tiny_model()}/model.safetensors")
    options = {"epochs": 1, "dropout": 0, "zero_stage": stage, "micro_batch_tokens": 150}
    _, actual = run_training(make_tiny_model(), tmp_path / "bf16", "bf16", **options)
    _, expected = run_training(make_tiny_model(), tmp_path / "fp32", "fp32", **options)
    for name in (name for name in initial if name.endswith("weight")):
        updates = [(weights[name] - initial[name]).flatten() for weights in (actual, expected)]
        assert torch.cosine_similarity(*updates, dim=0) > 0.9, name
