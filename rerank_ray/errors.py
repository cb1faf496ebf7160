"""The errors that the user can act on, and the removal of secrets from messages."""

import os
import re

ENOSPC_MESSAGE = "No space left on device"
_SECRET_VARIABLE_PATTERN = re.compile(r"(TOKEN|SECRET|SECRET_ACCESS_KEY|PASSWORD|API_KEY)$")
_MIN_SECRET_LENGTH = 8
_OUT_OF_MEMORY_PATTERN = re.compile("allocate memory|out of memory|running low on memory")


class UserError(Exception):
    """An error in the recipe, the input or the cluster. The message names the location and the cause."""


class NoGainError(Exception):
    """A gain was required, and the evaluation does not show one. All results have been published."""


def find_user_error(error: BaseException) -> UserError | None:
    """Return the UserError, if any, inside the wrapper exceptions of Ray, Ray Data and Ray Train."""
    stack = [error]
    visited_ids = set()
    while stack:
        current = stack.pop()
        # Ray's wrapper, which has a `cause`, is a subclass of the type that it wraps.
        if isinstance(current, UserError) and not hasattr(current, "cause"):
            return current
        visited_ids.add(id(current))
        causes = [getattr(current, "cause", None), current.__cause__, *getattr(current, "worker_failures", {}).values()]
        stack += [cause for cause in causes if isinstance(cause, BaseException) and id(cause) not in visited_ids]
    return None


def is_out_of_memory(error: BaseException) -> bool:
    """Recognize the errors of Python, of torch on a CPU or a GPU, and of Ray's memory monitor."""
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY_PATTERN.search(str(error)))


def format_disk_full_message(path: str) -> str:
    """`path` is the output directory or a path under its `.work/`."""
    output_directory = path.partition("/.work/")[0]
    return (
        f"a disk is full: the one that holds {output_directory}, or a node's temporary directory. "
        "Free some space, then run the same command to resume."
    )


def redact_secrets(text: str) -> str:
    """Mask the values of secret environment variables, and the credentials and signed query strings of URLs."""
    for name in os.environ:
        if _SECRET_VARIABLE_PATTERN.search(name) and len(secret := os.environ[name]) >= _MIN_SECRET_LENGTH:
            text = text.replace(secret, "***")
    text = re.sub(r"(?<=://)([^/\s:]+:(?!\d+/)\S*|[^/\s]+)@", "***@", text)
    return re.sub(r"(://[^\s?]+\?)(?=[\w.%-]+=)[^\s'\"]*[^\s'\":,]", r"\1***", text)
