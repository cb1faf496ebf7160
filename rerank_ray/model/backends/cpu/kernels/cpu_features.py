"""The features of the CPU that Numba compiles for. `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` override them."""

from rerank_ray.model.backends.cpu.kernels.numba_internals import get_target_cpu

_CPU_NAME, _FEATURES = get_target_cpu()

# Whether the microkernel has a dot-product instruction for each type.
HAS_INT16 = "avx2" in _FEATURES
HAS_INT8 = "avx512vnni" in _FEATURES
HAS_BF16 = "avx512bf16" in _FEATURES

# AMD's adders and multipliers use separate execution ports. Intel's share theirs, and would gain nothing.
USE_WINOGRAD = HAS_INT8 and _CPU_NAME.startswith("znver")
REGISTER_WIDTH = 16 if "avx512bw" in _FEATURES else 8  # in 32-bit words
