"""Numba decorators whose disk cache is keyed by a hash of the whole package's source.

Numba's default cache is keyed by directory, and Ray unpacks each changed working directory into a new one. The default
also misses a change to a helper function in another file.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import xxhash
from numba.core import caching

_SOURCE_PATHS = sorted(Path(__file__).parent.rglob("*.py"))
_SOURCE_HASH = xxhash.xxh3_64_hexdigest(b"".join(path.read_bytes() for path in _SOURCE_PATHS))


def _make_source_hash_locator(base_locator: Any) -> Any:
    """Return a subclass of `base_locator` that caches this package's functions under `_SOURCE_HASH`."""

    class SourceHashLocator(base_locator):
        @classmethod
        def from_function(cls, function: Callable[..., Any], source_path: str) -> Any:
            if not (function.__module__ or "").startswith("rerank_ray."):
                return None
            return super().from_function(function, source_path)

        @classmethod
        def get_suitable_cache_subpath(cls, source_path: str) -> str:
            return "rerank_ray"

        def get_cache_path(self) -> str:
            return f"{super().get_cache_path()}/{_SOURCE_HASH}"

    return SourceHashLocator


_BASE_LOCATORS = (caching.UserProvidedCacheLocator, caching.UserWideCacheLocator, caching.InTreeCacheLocator)
_LOCATORS = [_make_source_hash_locator(locator) for locator in _BASE_LOCATORS]
# Numba uses the first locator that accepts a function, so these are prepended.
# The public NUMBA_CACHE_LOCATOR_CLASSES would replace the locators of all other code too, also in child processes.
caching.CacheImpl._locator_classes[:0] = _LOCATORS


def _can_cache(function: Callable[..., Any]) -> bool:
    """Return whether a cache directory is writable. If none is, Numba raises an error instead of compiling."""
    return any(locator.from_function(function, function.__code__.co_filename) for locator in _LOCATORS)


def njit(**options: Any) -> Any:
    return lambda function: numba.njit(cache=_can_cache(function), nogil=True, **options)(function)


def cfunc(signature: Any) -> Any:
    return lambda function: numba.cfunc(signature, cache=_can_cache(function), error_model="numpy")(function)
