# docker build --file deploy/Dockerfile --tag REGISTRY/rerank-ray:0.1.0 .
FROM python:3.14
COPY pyproject.toml constraints.txt README.md /project/
COPY rerank_ray /project/rerank_ray
COPY configs /project/configs
COPY jobs /project/jobs
WORKDIR /project
RUN pip install --no-cache-dir --constraint constraints.txt --editable '.[s3,serve]' && useradd --create-home ray
USER ray
ENV RAY_USAGE_STATS_ENABLED=0
# GKE mounts the NVIDIA driver here.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
