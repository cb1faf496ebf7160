"""The application as a Ray Serve deployment. `deploy/serve.yaml` configures it."""

from fastapi import FastAPI
from ray import serve

from rerank_ray.runtime.resources import check_assigned_gpu
from rerank_ray.serve.settings import ServeSettings


@serve.ingress()
class _Replica:
    def __init__(self, settings: ServeSettings) -> None:
        from rerank_ray.serve.service import load_service  # only replicas need torch

        check_assigned_gpu()
        self._service = load_service(settings)

    def __serve_build_asgi_app__(self) -> FastAPI:
        from rerank_ray.serve.app import create_app

        return create_app(self._service)

    async def check_health(self) -> None:
        """Ray Serve replaces the replica if this raises."""
        await self._service.check_health()


def build_application(settings: ServeSettings) -> serve.Application:
    """Ray Serve converts a config's `args` to `settings`, and its `deployments` override these options."""
    deployment = serve.deployment(
        _Replica,
        name="reranker",
        ray_actor_options={"num_cpus": 2},  # which is also the number of torch threads
        # Scoring is compute-bound, so a few requests per replica already mean a queue.
        autoscaling_config={"min_replicas": 1, "max_replicas": 8, "target_ongoing_requests": 4},
        max_ongoing_requests=settings.max_requests,
        max_queued_requests=settings.max_requests,  # in each proxy; unbounded by default
        graceful_shutdown_timeout_s=600,  # after the default of 20 s, a full queue may still have accepted requests
        backpressure_config={"status_code": 429, "retry_after_s": 1},
    )
    return deployment.bind(settings)
