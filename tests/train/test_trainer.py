"""The training loop on real worker processes, which the tests of this file share."""

import dataclasses
import itertools
import json
import os
import uuid
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import ray
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.nn import functional

from rerank_ray import Reranker, UserError
from rerank_ray.model.scoring_config import load_scoring_config
from rerank_ray.storage.model_source import ModelSource
from rerank_ray.train.job import TrainingJob
from rerank_ray.train.objective import compute_learning_rate
from rerank_ray.train.settings import LoraSettings, PhaseSettings, TrainSettings
from rerank_ray.train.student import (
    get_trainable_parameters,
    load_starting_weights,
    load_student,
    load_trained_reranker,
)
from rerank_ray.train.summary import format_train_summary, get_exported_result
from tests.support.data import generate_word_pairs
from tests.support.models import PAIRS
from tests.support.stand_ins import PROMPT, STAND_INS, make_stand_in, predict_with_cross_encoder
from tests.train.shards import write_shard, write_tokenized_dataset

LIST_SIZES = (3, 1, 7, 2, 4)
LORA = LoraSettings(rank=3)
DEFAULT_PHASE = {"loss": {"ranknet": 1, "bce": 0.5}, "epochs": 3, "batch_size": 2, "learning_rate": 1e-3}
PRECISION_BY_RANK = "by rank"  # in place of a precision: simulates workers with different hardware


class InjectedError(Exception):
    pass


class TrainingRun(NamedTuple):
    job: TrainingJob
    weights: dict  # as exported
    result: dict


def reverse_gradient_order(forward):
    """Autograd runs the oldest operation last, so the second flat parameter's gradient is ready after the first's."""
    return lambda batch, first, second: forward(batch, first, second.clone())


def keep_gradient_order(forward):
    return forward


@ray.remote(num_cpus=0)
class TrainingWorker:
    def run_job(self, job, rank, world_size, rendezvous_path, fail_at_step, use_flat_parameters, default_token_budget):
        from rerank_ray.model.backends import get_backend
        from rerank_ray.train.trainer import Trainer

        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
        if not torch.distributed.is_initialized():
            torch.distributed.init_process_group("gloo", f"file://{rendezvous_path}", rank=rank, world_size=world_size)
        if job.precision == "fp16":  # torch emulates it on any CPU, slowly, so DeepSpeed rejects it
            import deepspeed

            deepspeed.get_accelerator().is_fp16_supported = lambda: True
        if job.precision == PRECISION_BY_RANK:
            job = dataclasses.replace(job, precision="auto" if rank == 0 else "fp16")  # auto is never fp16
        capture = None
        if use_flat_parameters:  # as on a GPU, but without the graphs
            capture = keep_gradient_order if rank == 0 else reverse_gradient_order
        backend = get_backend(torch.device("cpu"))
        backend.make_training_capture = lambda *_: capture
        backend.get_micro_batch_tokens = lambda _: default_token_budget
        trainer = Trainer(job, torch.device("cpu"))
        compute_gradients = trainer.engine.compute_gradients

        def step_or_fail(*arguments):
            if trainer.state.step == fail_at_step:
                raise InjectedError
            return compute_gradients(*arguments)

        trainer.engine.compute_gradients = step_or_fail
        try:
            trainer.run()
        except InjectedError:
            trainer.engine.close()


@pytest.fixture(scope="module")
def run_training(cluster, tmp_path_factory):
    """A function that runs a job on one or two workers. It returns a TrainingRun, or None with `fail_at_step`."""
    rendezvous_directory = tmp_path_factory.mktemp("rendezvous")
    worker_groups = {}  # by worker count
    rendezvous_paths = {}

    def start_workers(worker_count):
        for worker in worker_groups.get(worker_count, ()):
            ray.kill(worker)
        worker_groups[worker_count] = [TrainingWorker.remote() for _ in range(worker_count)]
        rendezvous_paths[worker_count] = rendezvous_directory / uuid.uuid4().hex

    start_workers(1)
    start_workers(2)

    def run_job(job, worker_count=2, fail_at_step=None, flat_ranks=(), default_token_budgets=(4096, 4096)):
        """`flat_ranks` are the ranks whose backend supports flat parameters. `default_token_budgets` is by rank."""
        rendezvous_path = rendezvous_paths[worker_count]
        futures = [
            worker.run_job.remote(
                job, rank, worker_count, rendezvous_path, fail_at_step, rank in flat_ranks, default_token_budgets[rank]
            )
            for rank, worker in enumerate(worker_groups[worker_count])
        ]
        try:
            finished_futures, _ = ray.wait(futures, timeout=120)
            ray.get(finished_futures)
            ray.get(futures, timeout=60)
        except Exception as error:
            if not isinstance(error, UserError):  # the other worker may be blocked in a collective
                start_workers(worker_count)
            raise
        if fail_at_step is not None:
            return None
        weights = load_file(f"{job.directory}/model/model.safetensors")
        return TrainingRun(job, weights, json.loads(Path(job.result_url).read_text()))

    yield run_job
    for worker in itertools.chain(*worker_groups.values()):
        ray.kill(worker)


@pytest.fixture(scope="module")
def make_job(tmp_path_factory, make_tiny_model):
    def build_job(list_sizes=LIST_SIZES, model_type="bert", precision="fp32", phase=None, validation_size=0, **options):
        """`model_type` may name a stand-in. `phase` overrides DEFAULT_PHASE; `options` are fields of TrainSettings."""
        model_directory = make_stand_in(model_type) if model_type in STAND_INS else make_tiny_model(model_type)
        settings = TrainSettings(model=model_directory, max_length=64, **options)
        model_source = ModelSource(model_directory, "", prompt=settings.get_scoring_prompt())
        shard_directory = tmp_path_factory.mktemp("shards")
        return TrainingJob(
            phase_name="lists",
            settings=settings,
            phase=PhaseSettings(**(DEFAULT_PHASE | (phase or {}))),
            model=model_source,
            dataset=write_tokenized_dataset(
                shard_directory, model_directory, list_sizes, validation_size, prompt=model_source.prompt
            ),
            seed=0,
            precision=precision,
            directory=str(tmp_path_factory.mktemp("job")),
        )

    return build_job


def pad_token_values(values, tokens):
    sequences = torch.tensor(values).long().split(tokens.lengths.tolist())
    return torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True)


def compute_reference_scores(model, examples):
    token_ids = pad_token_values(examples.tokens.ids, examples.tokens)
    token_types = pad_token_values(examples.tokens.types, examples.tokens)
    return model(input_ids=token_ids, token_type_ids=token_types, attention_mask=token_ids > 0).logits[:, 0]


def compute_reference_loss(model, examples):
    """The loss of DEFAULT_PHASE."""
    scores = compute_reference_scores(model, examples)
    loss = 0.5 * functional.binary_cross_entropy_with_logits(scores, torch.tensor(examples.labels))
    has_same_query = examples.query_hashes[:, None] == examples.query_hashes
    is_preferred = has_same_query & (examples.teacher_scores[:, None] > examples.teacher_scores)
    if is_preferred.any():
        loss += -functional.logsigmoid(scores[:, None] - scores)[torch.tensor(is_preferred)].mean()
    return loss


def train_reference_model(job):
    """Return weights trained with transformers, padding and AdamW, without our forward pass, batching or losses."""
    from transformers import AutoModelForSequenceClassification

    model = AutoModelForSequenceClassification.from_pretrained(job.model.location)
    if lora := job.settings.lora:
        from peft import LoraConfig, get_peft_model

        torch.manual_seed(job.seed)
        layer_pattern = r"bert\.encoder\..*(query|key|value|dense)"
        model = get_peft_model(model, LoraConfig(r=lora.rank, lora_alpha=2 * lora.rank, target_modules=layer_pattern))
        for head_module in (model.bert.pooler, model.classifier):
            head_module.requires_grad_()
    model.eval()
    parameter_groups = []
    for name, parameter in model.named_parameters():
        has_decay = parameter.ndim == 2 and "embeddings" not in name
        parameter_groups.append({"params": [parameter], "weight_decay": 0.01 if has_decay else 0.0})
    optimizer = torch.optim.AdamW(parameter_groups)
    batches = job.dataset.iter_batches(job.phase.batch_size, job.seed, first_step=0)
    for step_index in range(job.total_steps):
        loss = compute_reference_loss(model, next(batches))
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for group in optimizer.param_groups:
            group["lr"] = compute_learning_rate(job.phase, step_index, job.total_steps)
        optimizer.step()
    return (model.merge_and_unload() if lora else model).state_dict()


def drop_key_biases(weights):
    """The loss does not depend on them, so their gradient is rounding noise, which Adam scales up to a full step."""
    return {name: weight for name, weight in weights.items() if "key.bias" not in name}


def assert_weights_match_reference(run):
    expected = train_reference_model(run.job)
    torch.testing.assert_close(drop_key_biases(run.weights), drop_key_biases(expected), atol=3e-5, rtol=0)


def test_workers_that_choose_different_dtypes_use_float32(run_training, make_job):
    run = run_training(make_job(dropout=0, phase={"batch_size": 4}, zero_stage=2, precision=PRECISION_BY_RANK))
    assert run.result["dtype"] == "float32"
    assert_weights_match_reference(run)


def mark_slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(
    scope="module",
    params=[
        (1, {}),
        *((2, {"zero_stage": stage, "micro_batch_tokens": budget}) for stage in range(4) for budget in (20, 4096)),
        *((2, {"zero_stage": stage, "activation_checkpointing": True}) for stage in (2, 3)),
        *((2, {"zero_stage": stage, "offload_optimizer": True, "micro_batch_tokens": 20}) for stage in (1, 2, 3)),
        (2, {"deepspeed": {"zero_optimization": {"stage": 2, "reduce_scatter": False}}}),
    ],
    ids=str,
)
def partitioned_run(request, run_training, make_job):
    """Five ragged lists in batches of four, so one worker has no rows in the last step of each epoch."""
    worker_count, settings = request.param
    return run_training(make_job(dropout=0, phase={"batch_size": 4}, **settings), worker_count)


def test_any_partition_of_a_step_matches_the_reference(partitioned_run):
    assert_weights_match_reference(partitioned_run)


def test_any_partition_of_a_step_counts_each_pair_once(partitioned_run):
    assert partitioned_run.result["pairs"] == DEFAULT_PHASE["epochs"] * sum(LIST_SIZES)


@pytest.mark.parametrize(
    ("worker_count", "precision", "settings"),
    [
        (1, "auto", {}),
        (2, "auto", {"zero_stage": 3}),
        (2, "bf16", {"zero_stage": 2}),
        pytest.param(1, "auto", {"deepspeed": {"bf16": {"enabled": True}}}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_low_precision_updates_align_with_the_reference(run_training, make_job, worker_count, precision, settings):
    job = make_job(dropout=0, micro_batch_tokens=60, phase={"batch_size": 4}, precision=precision, **settings)
    initial_weights = load_file(f"{job.model.location}/model.safetensors")
    actual_weights = run_training(job, worker_count).weights
    expected_weights = train_reference_model(job)
    for name, initial_weight in initial_weights.items():
        if name.endswith("weight"):
            actual_update = (actual_weights[name] - initial_weight).flatten()
            expected_update = (expected_weights[name] - initial_weight).flatten()
            assert torch.cosine_similarity(actual_update, expected_update, dim=0) > 0.9, name


@pytest.fixture(
    scope="module",
    params=[
        (0, "fp32"),
        (1, "auto"),
        (2, "fp16"),
        (3, "bf16"),
        *(mark_slow((stage, "bf16")) for stage in range(3)),
        mark_slow((3, "auto")),
        mark_slow((0, "fp16")),
    ],
    ids=str,
)
def resumed_run(request, run_training, make_job):
    """A run with dropout that failed and resumed three times."""
    zero_stage, precision = request.param
    job = make_job(precision=precision, zero_stage=zero_stage, checkpoint_every=1, validation_size=1)
    for step in (1, 3, 8):  # mid-epoch, an epoch's last step, the last checkpoint
        run_training(job, fail_at_step=step)
    return run_training(job)


def test_resumed_run_is_identical_to_an_uninterrupted_run(resumed_run, run_training, tmp_path):
    expected = run_training(dataclasses.replace(resumed_run.job, directory=str(tmp_path)))
    assert resumed_run.result["curve"] == expected.result["curve"]
    assert resumed_run.result["validations"] == expected.result["validations"]
    torch.testing.assert_close(resumed_run.weights, expected.weights, atol=0, rtol=0)


def test_training_resumes_from_the_latest_checkpoint(resumed_run):
    assert resumed_run.result["resumed_from"] == [1, 3, 8]


def test_two_checkpoints_are_retained(resumed_run):
    assert len(list(Path(resumed_run.job.directory).glob("step-*"))) == 2


def test_exported_weights_are_the_float32_master_weights(resumed_run):
    weight = resumed_run.weights["classifier.weight"]
    assert not torch.equal(weight, weight.bfloat16().float())


def test_checkpoint_with_a_whole_embedding_resumes_exactly(run_training, make_job, tmp_path):
    """Release 0.1.0 did not prune the embedding of ELECTRA."""
    job = make_job(model_type="electra", checkpoint_every=4, validation_size=1)
    run_training(job, fail_at_step=5)
    (checkpoint_path,) = Path(job.directory).glob("step-*")
    tensors = {key: tensor.clone() for key, tensor in load_file(checkpoint_path).items()}
    metadata = safe_open(checkpoint_path, "pt").metadata()
    embedding_name = "electra.embeddings.word_embeddings.weight"
    for group in ("weights", "best", "exp_avg", "exp_avg_sq"):
        key = f"{group}/model.{embedding_name}"
        whole_tensor = load_file(f"{job.model.location}/model.safetensors")[embedding_name].clone()
        whole_tensor[torch.tensor(job.dataset.used_token_ids)] = tensors[key]
        tensors[key] = whole_tensor
    save_file(tensors, checkpoint_path, metadata)

    actual = run_training(job)
    expected = run_training(dataclasses.replace(job, directory=str(tmp_path)))
    assert actual.result["resumed_from"] == [4]
    assert actual.result["curve"] == expected.result["curve"]
    torch.testing.assert_close(actual.weights, expected.weights, atol=0, rtol=0)


@pytest.fixture(scope="module")
def reconfigured_run(run_training, make_job):
    """A run that resumed with another worker count and ZeRO stage, after its checkpoint of step 4 was truncated."""
    job = make_job(dropout=0, zero_stage=3, checkpoint_every=2)
    run_training(job, fail_at_step=5)
    latest_checkpoint = max(Path(job.directory).glob("step-*"))
    latest_checkpoint.write_bytes(latest_checkpoint.read_bytes()[:-10])
    settings = dataclasses.replace(job.settings, zero_stage=1)
    return run_training(dataclasses.replace(job, settings=settings), worker_count=1)


def test_corrupt_checkpoint_is_skipped(reconfigured_run):
    assert reconfigured_run.result["resumed_from"] == [2]


def test_resuming_with_another_worker_count_and_zero_stage_matches_the_reference(reconfigured_run):
    assert_weights_match_reference(reconfigured_run)


@pytest.mark.parametrize(
    "settings",
    [
        *({"zero_stage": stage} for stage in range(3)),
        {"zero_stage": 2, "deepspeed": {"zero_optimization": {"reduce_bucket_size": 1024}}},
    ],
    ids=str,
)
def test_flat_parameters_match_the_reference(run_training, make_job, settings):
    job = make_job(dropout=0, micro_batch_tokens=20, phase={"batch_size": 4}, **settings)
    assert_weights_match_reference(run_training(job, flat_ranks=(0, 1)))


def test_workers_with_different_device_memory_match_the_reference(run_training, make_job):
    job = make_job(dropout=0, phase={"batch_size": 4})
    assert_weights_match_reference(run_training(job, flat_ranks=(0,), default_token_budgets=(4096, 20)))


def test_checkpoint_resumes_with_and_without_flat_parameters(run_training, make_job):
    job = make_job(dropout=0, zero_stage=2, checkpoint_every=1)
    run_training(job, fail_at_step=3, flat_ranks=(0, 1))
    run_training(job, fail_at_step=6)
    run = run_training(job, worker_count=1, flat_ranks=(0,))
    assert run.result["resumed_from"] == [3, 6]
    assert_weights_match_reference(run)


@pytest.mark.parametrize("validation_size", [0, 1])
def test_dropout_is_active_in_every_step(run_training, make_job, validation_size):
    # Without updates and with one example, only dropout can change the loss.
    phase = {"learning_rate": 0, "epochs": 4}
    job = make_job(list_sizes=[7], phase=phase, validation_size=validation_size, dropout=0.3)
    curve = run_training(job, worker_count=1).result["curve"]
    assert len({point["loss"] for point in curve}) == 4


@pytest.mark.parametrize(
    ("model_type", "settings"), [("modernbert", {"zero_stage": 3}), ("xlm-roberta", {}), ("deberta-v2", {})]
)
def test_other_architectures_learn(run_training, make_job, model_type, settings):
    phase = {"loss": {"bce": 1}, "batch_size": 16, "epochs": 4, "learning_rate": 5e-3}
    job, _, result = run_training(make_job([1] * 200, model_type, "auto", phase, validation_size=40, **settings))
    assert result["best"]["loss"] < 0.5 < result["start"]["loss"]
    assert load_scoring_config(f"{job.directory}/model").threshold == get_exported_result(result)["threshold"]


@pytest.fixture(scope="module")
def early_stopped_run(run_training, make_job, tmp_path_factory):
    """A run whose validation labels are inverted, so that learning increases the validation loss."""
    phase = {"loss": {"bce": 1}, "epochs": 9, "validate_every": 2, "patience": 3, "schedule": "constant", "warmup": 0}
    job = make_job([1] * 40, phase=phase, validation_size=20)
    examples = job.dataset.validation_shards[0].read_examples()
    inverted_examples = dataclasses.replace(examples, labels=1 - examples.labels)
    inverted_shard = write_shard(tmp_path_factory.mktemp("shards"), inverted_examples)
    dataset = dataclasses.replace(job.dataset, validation_shards=[inverted_shard])
    return run_training(dataclasses.replace(job, dataset=dataset))


def test_best_validation_has_the_lowest_loss(early_stopped_run):
    result = early_stopped_run.result
    assert result["best"] == min(result["validations"], key=lambda validation: validation["loss"])


def test_training_stops_after_patience_validations_without_improvement(early_stopped_run):
    job, _, result = early_stopped_run
    assert result["best"] == result["validations"][-1 - job.phase.patience]
    assert result["step"] < job.total_steps


def test_early_stopping_exports_the_best_checkpoint_of_a_new_head(early_stopped_run, run_training, tmp_path):
    from transformers import AutoModel, AutoTokenizer

    job = early_stopped_run.job
    for auto_class in (AutoModel, AutoTokenizer):
        auto_class.from_pretrained(job.model.location).save_pretrained(tmp_path / "encoder")
    job = dataclasses.replace(job, model=ModelSource(str(tmp_path / "encoder"), ""), directory=str(tmp_path / "full"))
    _, weights, result = run_training(job)
    assert result["best"]["step"] < result["step"]
    assert [run["new_head"] for run in (early_stopped_run.result, result)] == [False, True]
    assert "a new one was initialized" in format_train_summary({"lists": result | {"steps": 0, "cut_share": 0}})

    phase = dataclasses.replace(job.phase, max_steps=result["best"]["step"])
    dataset = dataclasses.replace(job.dataset, validation_shards=[])
    expected = run_training(dataclasses.replace(job, phase=phase, dataset=dataset, directory=str(tmp_path / "short")))
    torch.testing.assert_close(weights, expected.weights, atol=0, rtol=0)


@pytest.mark.parametrize(("expected_name", "final_share"), [("start", 0), ("average", 0.5)])
def test_weights_that_validate_best_are_exported(run_training, make_job, tmp_path, expected_name, final_share):
    job = make_job([1] * 40, phase={"loss": {"bce": 1}, "validate_every": 1000}, validation_size=20, dropout=0)
    examples = job.dataset.validation_shards[0].read_examples()
    unvalidated_dataset = dataclasses.replace(job.dataset, validation_shards=[])
    final_weights = run_training(dataclasses.replace(job, dataset=unvalidated_dataset)).weights
    start_weights = load_file(f"{job.model.location}/model.safetensors")
    expected = {name: start_weights[name].lerp(final_weights[name], final_share) for name in final_weights}

    # These labels are the expected weights' own predictions, which minimize the loss.
    from transformers import AutoModelForSequenceClassification

    model = AutoModelForSequenceClassification.from_pretrained(job.model.location).eval()
    model.load_state_dict(expected)
    labels = compute_reference_scores(model, examples).sigmoid().detach().numpy()
    shard = write_shard(tmp_path, dataclasses.replace(examples, labels=labels))
    dataset = dataclasses.replace(job.dataset, validation_shards=[shard])
    _, weights, result = run_training(dataclasses.replace(job, dataset=dataset, directory=str(tmp_path / "job")))
    assert result["exported"] == expected_name
    torch.testing.assert_close(weights, expected)


def test_non_finite_loss_raises_user_error(run_training, make_job):
    with pytest.raises(UserError, match=r"the loss became nan at step \d. Lower train.lists.learning_rate"):
        run_training(make_job(phase={"learning_rate": 1e30}))


def test_constant_scores_raise_user_error(run_training, make_job, make_tiny_model):
    constant_model = ModelSource(make_tiny_model(constant=True), "")
    job = dataclasses.replace(make_job(phase={"learning_rate": 0}), model=constant_model)
    with pytest.raises(UserError, match="gives every pair the same score"):
        run_training(job)


def list_model_files(directory):
    return {str(path.relative_to(directory)) for path in Path(directory).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("module_stack", {}),
        ("two_labels", {}),
        ("logit_score", {"activation_checkpointing": True}),
        ("chat_model", PROMPT | {"lora": LORA}),
        mark_slow("default_prompt", {}),
        mark_slow("chat_classifier", {}),
        mark_slow("yes_no_template", {"zero_stage": 3}),
        mark_slow("mean_pooled_stack", {"zero_stage": 2}),
        mark_slow("module_stack", {"zero_stage": 3, "lora": LORA}),
        mark_slow("padded_stack", {"zero_stage": 3}),
        mark_slow("capped_logit_score", {"zero_stage": 3, "lora": LORA, "activation_checkpointing": True}),
    ],
    ids=str,
)
def test_training_keeps_the_head_and_exports_the_same_layout(run_training, make_job, name, settings):
    phase = {"loss": {"bce": 1}, "batch_size": 16, "epochs": 2, "learning_rate": 3e-3}
    job = make_job([1] * 64, name, phase=phase, validation_size=16, **settings)
    result = run_training(job).result
    source_directory, export_directory = job.model.location, f"{job.directory}/model"

    # Validation before the first step sees the scores of the unchanged model.
    validation_rows = generate_word_pairs(80)[64:]
    prompt_options = {key: settings[key] for key in PROMPT if key in settings}
    base_model = Reranker(source_directory, precision="fp32", **prompt_options)
    base_scores = torch.from_numpy(base_model.predict([row[:2] for row in validation_rows]))
    labels = torch.tensor([row[2] for row in validation_rows]).float()
    base_loss = functional.binary_cross_entropy_with_logits(base_scores, labels).item()
    assert result["start"]["loss"] == pytest.approx(base_loss, abs=1e-4)
    assert result["exported"] != "start"

    assert list_model_files(source_directory) <= list_model_files(export_directory)
    exported_scores = Reranker(export_directory, precision="fp32").predict(PAIRS)
    np.testing.assert_allclose(exported_scores, predict_with_cross_encoder(export_directory, PAIRS), atol=1e-4)
    assert np.abs(exported_scores - base_model.predict(PAIRS)).max() > 0.01


@pytest.mark.parametrize(
    ("settings", "flat_ranks"),
    [
        ({"zero_stage": 0}, ()),
        mark_slow({"zero_stage": 1}, ()),
        ({"zero_stage": 2}, (0, 1)),
        mark_slow({"zero_stage": 2, "activation_checkpointing": True}, ()),
        ({"zero_stage": 3, "activation_checkpointing": True}, ()),
    ],
    ids=str,
)
def test_merged_lora_weights_match_peft(run_training, make_job, settings, flat_ranks):
    job = make_job(dropout=0, lora=LORA, micro_batch_tokens=20, phase={"batch_size": 4}, **settings)
    assert_weights_match_reference(run_training(job, flat_ranks=flat_ranks))


@pytest.mark.parametrize(
    ("zero_stage", "precision"), [mark_slow(0, "bf16"), mark_slow(1, "auto"), mark_slow(2, "bf16"), (3, "auto")]
)
def test_lora_checkpoint_holds_only_adapters_and_resumes_exactly(
    run_training, make_job, tmp_path, zero_stage, precision
):
    job = make_job(
        model_type="logit_score", precision=precision, lora=LORA, zero_stage=zero_stage, checkpoint_every=4, dropout=0.1
    )
    run_training(job, fail_at_step=5)
    (checkpoint_path,) = Path(job.directory).glob("step-*")
    assert {".lora_" in name for name in load_file(checkpoint_path)} == {True}
    resumed = run_training(job)
    expected = run_training(dataclasses.replace(job, directory=str(tmp_path)))
    assert resumed.result["resumed_from"] == [4]
    torch.testing.assert_close(resumed.weights, expected.weights, atol=0, rtol=0)


def test_mean_of_adapters_is_the_mean_of_the_merged_models(make_job):
    job = make_job(model_type="logit_score", lora=LORA)
    scorer, _ = load_student(job.model, job.settings, job.dataset.used_token_ids, job.seed)
    trained_weights = {name: torch.randn_like(weight) for name, weight in get_trainable_parameters(scorer).items()}
    start_weights = load_starting_weights(job, trained_weights)
    mean_weights = {name: (weight + trained_weights[name]) / 2 for name, weight in start_weights.items()}
    start, trained, mean = (
        load_trained_reranker(job, weights).get_parameters()
        for weights in (start_weights, trained_weights, mean_weights)
    )
    torch.testing.assert_close(mean, {name: (start[name] + trained[name]) / 2 for name in start})
