"""A model that does no inference, so that a job's measured time is that of everything else."""

import numpy as np

from rerank_ray.inference.model_spec import ModelSpec


class StubScorer:
    cut_short = 0
    checking = False

    def predict(self, pairs):
        return np.array([len(passage) for _, passage in pairs], np.float32)


class StubModelSpec(ModelSpec):
    def load_model(self):
        return StubScorer()
