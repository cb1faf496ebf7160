import pytest

from rerank_ray import Reranker, UserError


def test_lone_surrogate_raises_user_error(make_tiny_model):
    with pytest.raises(UserError, match=r"lone surrogate U\+D83D at index 4.*cut \\ud83d"):
        Reranker(make_tiny_model()).predict([("query", "passage"), ("query", "cut \ud83d")])
