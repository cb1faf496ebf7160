import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import coo_array, csgraph

from rerank_ray.text.minhash import combine_hashes
from rerank_ray.text.union_find import build_equal_key_edges, find_component_roots

ROW_COUNT = 31
ROW_INDICES = st.integers(0, ROW_COUNT - 1)


@given(st.lists(st.tuples(ROW_INDICES, ROW_INDICES), min_size=1, max_size=40))
def test_component_roots_match_scipy(row_pairs):
    edges = np.array(row_pairs).T
    adjacency = coo_array((np.ones(edges.shape[1]), edges), (ROW_COUNT, ROW_COUNT))
    _, labels = csgraph.connected_components(adjacency, directed=False)
    expected = [labels.tolist().index(label) for label in labels]
    assert find_component_roots(ROW_COUNT, [edges]).tolist() == expected


@given(st.lists(st.integers(0, 8), max_size=30))
def test_rows_with_equal_keys_form_one_component(values):
    keys = combine_hashes(np.array(values, np.uint64))
    roots = find_component_roots(len(keys), [build_equal_key_edges(keys)])
    assert roots.tolist() == [values.index(value) for value in values]
