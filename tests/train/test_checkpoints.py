import threading

import numpy as np
import pytest
import torch

from rerank_ray.storage.model_source import ModelSource
from rerank_ray.train import checkpoints
from rerank_ray.train.checkpoints import CheckpointWriter, open_latest_checkpoint, save_checkpoint
from rerank_ray.train.settings import TrainSettings
from rerank_ray.train.student import get_kept_rows, get_trainable_parameters, load_student


@pytest.mark.parametrize("is_pruned", [False, True])
def test_embedding_is_read_with_the_rows_that_the_student_has(make_tiny_model, tmp_path, is_pruned):
    source = ModelSource(make_tiny_model("electra"), "")
    student, _ = load_student(source, TrainSettings(model=source.location), np.array([0, 5, 101, 102]), seed=0)
    expected = {name: parameter.detach() for name, parameter in get_trainable_parameters(student).items()}
    whole_model = source.create_loader().load_weights().make_scorer()
    save_checkpoint(str(tmp_path), 1, {"weights": expected if is_pruned else whole_model.state_dict()}, {})

    assert len(student.model.get_input_embeddings().weight) == 4
    with open_latest_checkpoint(str(tmp_path), get_kept_rows(student)) as checkpoint:
        actual = {name: checkpoint.read_tensor("weights", name) for name in expected}
        torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def test_writer_returns_before_storage_and_is_not_due_until_it_has_finished(tmp_path, monkeypatch):
    is_storage_ready = threading.Event()

    def save_when_ready(*arguments):
        assert is_storage_ready.wait(20)
        save_checkpoint(*arguments)

    monkeypatch.setattr(checkpoints, "save_checkpoint", save_when_ready)
    monkeypatch.setattr(checkpoints, "MIN_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(checkpoints, "MAX_STALL_FRACTION", float("inf"))
    writer = CheckpointWriter(str(tmp_path))
    writer.submit_checkpoint(7, lambda: {"weights": {"bias": torch.ones(2)}}, {"step": 7})
    assert not writer.is_due()
    is_storage_ready.set()
    writer.wait_for_write()
    assert writer.is_due()
    with open_latest_checkpoint(str(tmp_path)) as checkpoint:
        assert (checkpoint.state, checkpoint.read_tensor("weights", "bias").tolist()) == ({"step": 7}, [1, 1])


def test_failed_write_is_raised_by_the_next_checkpoint(tmp_path):
    (tmp_path / "file").touch()
    writer = CheckpointWriter(str(tmp_path / "file"))
    writer.submit_checkpoint(1, dict, {})
    with pytest.raises(FileExistsError):
        writer.submit_checkpoint(2, dict, {})
