"""The server's settings: the options of `rerank-ray serve`, and the arguments of the Ray Serve application."""

import os
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from rerank_ray.errors import UserError

MAX_REPORTED_ERRORS = 3


class ServeSettings(BaseModel, extra="forbid", frozen=True):
    model: str = Field(description="a directory, an s3:// or gs:// URL of one, or a Hub id")
    revision: str | None = Field(default=None, description="of a Hub model")
    trust_remote_code: bool = Field(default=False, description="run the model's custom code")
    device: str | None = Field(default=None, description="such as cpu or cuda:1 (default: a GPU if there is one)")
    precision: Literal["auto", "bf16", "fp16", "fp32", "int8", "fp8"] = Field(
        default="auto", description="auto, bf16, fp16, fp32, int8 (CPUs) or fp8 (GPUs)"
    )
    max_length: int | None = Field(default=None, gt=0, description="tokens per pair (default: the model's limit)")
    instruction: str | None = Field(default=None, description="for a language model's prompt")
    api_key_env: str | None = Field(default=None, description="the environment variable that holds the API key")
    max_body_bytes: int = Field(default=8 << 20, gt=0, description="a larger request gets status 413")
    max_documents: int = Field(default=1000, gt=0, description="a request with more gets status 422")
    max_requests: int = Field(default=64, gt=0, description="in progress or queued; further ones get status 429")
    body_timeout: float = Field(default=30, gt=0, description="seconds to receive a body; then status 408")
    batch_tokens: int | None = Field(
        default=None, gt=0, description="the token budget of requests that are scored together (default: by device)"
    )

    def read_api_key(self) -> str | None:
        """Return the key that clients must send, or None if they need none."""
        if self.api_key_env is None:
            return None
        api_key = os.environ.get(self.api_key_env, "").strip()
        if not api_key:
            # The value is not quoted, since it may be the key itself.
            raise UserError("api_key_env must be the name of an environment variable that is set and not empty")
        return api_key


def format_validation_error(error: ValidationError) -> str:
    """Return the first errors with their field paths, and without the input, which can be megabytes."""
    messages = [
        f"{'.'.join(map(str, detail['loc'])) or 'body'}: {detail['msg']}"
        for detail in error.errors(include_input=False)[:MAX_REPORTED_ERRORS]
    ]
    return "; ".join(messages)
