"""The kernels' uses of Numba's private APIs. Check each of them when raising Numba's upper version bound."""

from numba.core import imputils, registry
from numba.core.compiler_lock import global_compiler_lock

# Decorates a function that must not run while another thread compiles.
hold_compiler_lock = global_compiler_lock

# Decorates the `iternext` implementation of an iterator whose values have no reference count.
implement_iternext = imputils.iternext_impl(imputils.RefType.UNTRACKED)
IternextResult = imputils._IternextResult


def get_target_cpu() -> tuple[str, set[str]]:
    """Return the LLVM name and the enabled features of the CPU that Numba compiles for."""
    # `torch.cpu.get_capabilities()` describes the host, and would ignore NUMBA_CPU_NAME and NUMBA_CPU_FEATURES.
    _, cpu_name, feature_flags = registry.cpu_target.target_context.codegen().magic_tuple()
    return cpu_name, {flag[1:] for flag in feature_flags.split(",") if flag.startswith("+")}
