"""The CPU kernels against float64 references, and compiled for other CPUs."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from rerank_ray import Reranker
from rerank_ray.model.backends.cpu.dropout import Dropout
from rerank_ray.model.backends.cpu.kernels.cpu_features import HAS_INT8
from rerank_ray.model.backends.cpu.kernels.gemm import Epilogue, run_gemm
from rerank_ray.model.backends.cpu.kernels.quantization import pack_int8, pack_int16
from tests.support.models import needs_int16

needs_int8 = pytest.mark.skipif(not HAS_INT8, reason="this CPU has no VNNI")
needs_other_targets = pytest.mark.skipif(
    not HAS_INT8 or "NUMBA_CPU_NAME" in os.environ, reason="this CPU has no VNNI, or NUMBA_CPU_NAME is already set"
)
for_other_targets = pytest.mark.parametrize(
    ("cpu_name", "cpu_features"),
    [("haswell", "+avx2,+fma"), ("cascadelake", "+avx2,+fma,+avx512f,+avx512bw,+avx512vnni")],
)
for_dropout_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])

# Constant rows give the largest sums, and sparse rows the largest terms.
MATRIX_FACTORIES = {
    "normal": torch.randn,
    "constant": torch.ones,
    "negative": lambda *shape: -torch.ones(shape),
    "sparse": lambda *shape: functional.pad(torch.ones(shape[0], 4), (0, shape[1] - 4)),
    "outliers": lambda *shape: torch.randn(shape) ** 7,
    "varying row scales": lambda *shape: torch.randn(shape) * 10 ** torch.empty(shape[0], 1).uniform_(-12, 8),
    "zeros": torch.zeros,
}
distributions = st.sampled_from(list(MATRIX_FACTORIES))
sizes = st.sampled_from([1, 2, 7, 31, 32, 33, 96, 130, 300, 1025])
GELU_COLUMN_COUNT = 3200


def compute_relative_errors(actual, left, right):
    """Return each error as a fraction of the largest dot product that vectors with those norms can have."""
    left, right = left.double(), right.double()
    left_norms = left.norm(dim=1).clamp(min=1e-15)
    right_norms = right.norm(dim=1).clamp(min=1e-15)
    return (actual - left @ right.T).abs() / torch.outer(left_norms, right_norms)


@needs_int16
@given(sizes, sizes, sizes, distributions, distributions, st.sampled_from([1, 3]))
def test_int16_gemm_matches_float64_in_every_layout(
    row_count, vector_length, column_count, left_distribution, right_distribution, thread_count
):
    torch.manual_seed(0)
    left = MATRIX_FACTORIES[left_distribution](row_count, vector_length)
    right = MATRIX_FACTORIES[right_distribution](column_count, vector_length)
    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    outputs = [
        run_gemm(left_operand, right_operand)[0]
        for left_operand in (left, left.T.contiguous().T, pack_int16(left, by_rows=True), pack_int16(left.T))
        for right_operand in (pack_int16(right, by_rows=True), pack_int16(right.T))
    ]
    torch.set_num_threads(original_thread_count)
    for output in outputs:
        assert compute_relative_errors(output, left, right).max() < 2e-5 * vector_length**0.5 + 1e-4


@needs_int8
@given(sizes, sizes, sizes, distributions, distributions)
def test_int8_gemm_is_exact_for_quantized_inputs(
    row_count, vector_length, column_count, left_distribution, right_distribution
):
    def round_to_int8_grid(matrix):
        scales = matrix.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127
        return (matrix / scales).round() * scales

    torch.manual_seed(0)
    left = round_to_int8_grid(MATRIX_FACTORIES[left_distribution](row_count, vector_length))
    right = round_to_int8_grid(MATRIX_FACTORIES[right_distribution](column_count, vector_length))
    output, _ = run_gemm(left, pack_int8(right))
    assert compute_relative_errors(output, left, right).max() < 1e-5


@pytest.fixture
def bias():
    """`GELU_COLUMN_COUNT` inputs of GELU, then five more values."""
    return torch.cat([torch.linspace(-9, 9, 3196), torch.tensor([-1e30, -1e3, 1e3, 1e30]), torch.randn(5)])


def run_epilogue(bias):
    """Return the last row of the output and of GELU's gradients. The product is zero, so GELU's input is `bias`."""
    epilogue = Epilogue(bias, GELU_COLUMN_COUNT, save_gelu_gradient=True)
    output, gelu_gradients = run_gemm(torch.zeros(9, 4), pack_int16(torch.zeros(4, len(bias))), epilogue)
    return output[8].double(), gelu_gradients[8].double()


@needs_int16
def test_epilogue_adds_bias_and_applies_gelu_to_leading_columns(bias):
    actual, _ = run_epilogue(bias)
    expected = torch.cat([functional.gelu(bias[:GELU_COLUMN_COUNT].double()), bias[GELU_COLUMN_COUNT:]])
    torch.testing.assert_close(actual, expected, atol=3e-5, rtol=1e-6)


@needs_int16
def test_epilogue_saves_gelu_gradient(bias):
    _, actual = run_epilogue(bias)
    gelu_input = bias[:GELU_COLUMN_COUNT].double().requires_grad_()
    functional.gelu(gelu_input).sum().backward()
    torch.testing.assert_close(actual, gelu_input.grad, atol=3e-5, rtol=1e-6)


@needs_int16
@pytest.mark.parametrize("non_finite_value", [torch.nan, torch.inf])
def test_non_finite_input_affects_only_its_row_or_column(non_finite_value):
    left, right = torch.randn(40, 50), torch.randn(64, 50)
    left[3, 7] = right[5, 9] = non_finite_value
    expected = (left @ right.T).isfinite()
    operand_pairs = [(left, pack_int16(right.T)), (pack_int16(left.T), pack_int16(right.T))]
    if HAS_INT8:
        operand_pairs.append((left, pack_int8(right)))
    for left_operand, right_operand in operand_pairs:
        output, _ = run_gemm(left_operand, right_operand, Epilogue(gelu_column_count=32))
        assert torch.equal(output.isfinite(), expected)


def apply_seeded_dropout(dtype):
    """Return a matrix of ones and its dropout at rate 0.2."""
    values = torch.ones(301, 333, dtype=dtype, requires_grad=True)
    torch.manual_seed(0)
    return values, Dropout(0.2)(values)


@for_dropout_dtypes
def test_dropout_zeroes_or_rescales_each_value(dtype):
    _, output = apply_seeded_dropout(dtype)
    assert set(output.unique().tolist()) == {0, 1.25}


@for_dropout_dtypes
def test_dropout_backward_uses_the_forward_mask(dtype):
    values, output = apply_seeded_dropout(dtype)
    assert torch.equal(torch.autograd.grad(output.sum(), values)[0], output)


@for_dropout_dtypes
def test_dropout_masks_are_independent_across_calls_rows_and_columns(dtype):
    values, output = apply_seeded_dropout(dtype)
    next_output = Dropout(0.2)(values)
    for other_output in (next_output, output.roll(1, 0), output.roll(1, 1)):
        assert ((output > 0) & (other_output > 0)).float().mean() == pytest.approx(0.8**2, abs=0.01)


@for_dropout_dtypes
def test_dropout_is_reproducible_from_the_torch_seed(dtype):
    _, first_output = apply_seeded_dropout(dtype)
    _, second_output = apply_seeded_dropout(dtype)
    assert torch.equal(second_output, first_output)


@for_dropout_dtypes
def test_dropout_output_can_be_modified_in_place(dtype):
    _, output = apply_seeded_dropout(dtype)
    expected = output + 1
    assert torch.equal(output.add_(1), expected)


def run_python_for_target(cpu_name, cpu_features, *arguments):
    """Run Python with Numba compiling for another CPU, and return its standard output."""
    environment = os.environ | {"NUMBA_CPU_NAME": cpu_name, "NUMBA_CPU_FEATURES": cpu_features}
    process = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@pytest.mark.slow
@needs_other_targets
@for_other_targets
def test_kernel_tests_pass_when_compiled_for_other_cpus(cpu_name, cpu_features):
    test_files = __file__, Path(__file__).with_name("test_attention.py")
    run_python_for_target(cpu_name, cpu_features, "-m", "pytest", "-q", *test_files)


@pytest.mark.slow
@needs_other_targets
@for_other_targets
def test_pickled_model_gives_the_same_score_on_other_cpus(cpu_name, cpu_features, make_tiny_model, tmp_path):
    model = Reranker(make_tiny_model(), device="cpu")
    model_path = tmp_path / "model"
    model_path.write_bytes(pickle.dumps(model))
    script = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb')).predict([('a', 'b')])[0])"
    actual = float(run_python_for_target(cpu_name, cpu_features, "-c", script, model_path))
    assert actual == pytest.approx(model.predict([("a", "b")])[0], abs=0.02)
