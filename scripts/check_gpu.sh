#!/usr/bin/env bash
# Check and time the project on this host's GPUs. Each part saves its log.
#
#   scripts/check_gpu.sh                  every part: tests, pipeline, resume, scoring, training
#   scripts/check_gpu.sh PART [ARG...]    one part; the arguments go to its command
#
# PYTHON is the interpreter, RESULTS_DIRECTORY receives the logs, and RERANK_RAY_DATA holds the public datasets.
# Without a GPU it fails, unless ALLOW_CPU=1 asks for a rehearsal.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-.venv/bin/python}
results_directory=${RESULTS_DIRECTORY:-runs/check_gpu}
mkdir -p "$results_directory"
export PYTHONUNBUFFERED=1 HF_HUB_DISABLE_PROGRESS_BARS=1

run_part() {
    case $1 in
        tests) "$python" -m pytest tests/test_gpu.py tests/test_cuda_kernels.py "${@:2}" ;;
        # A new output each time, since stored teacher scores and finished stages would be reused.
        pipeline) "$python" benchmarks/gpu_pipeline.py "$(mktemp -d "$results_directory/pipeline-XXXX")" "${@:2}" ;;
        resume) "$python" -m pytest -m slow tests/integration/test_faults.py::test_killed_training_worker_resumes "${@:2}" ;;
        scoring) "$python" benchmarks/gpu_scoring.py "${@:2}" ;;
        training) "$python" benchmarks/gpu_training.py "${@:2}" ;;
        *) echo "expected tests, pipeline, resume, scoring or training, not '$1'" && return 2 ;;
    esac
}

environment=$("$python" - <<'PYTHON'
import os, platform, sys
from importlib.metadata import version

import torch

gpu_names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
if not gpu_names and os.environ.get("ALLOW_CPU") != "1":
    sys.exit("torch sees no CUDA device. Set ALLOW_CPU=1 to rehearse on the CPU.")
print(f"GPUs: {gpu_names}; {os.cpu_count()} CPUs; Python {platform.python_version()}")
print(", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "sentence-transformers", "ray", "deepspeed")))
PYTHON
)

parts=("${@:1:1}")
[[ $# -gt 0 ]] || parts=(tests pipeline resume scoring training)
status=0
for part in "${parts[@]}"; do
    SECONDS=0
    result=passed
    { echo "$environment" && run_part "$part" "${@:2}"; } 2>&1 | tee "$results_directory/$part.log" || result=failed
    echo "$part: $result in $SECONDS s" | tee -a "$results_directory/$part.log"
    [[ $result == passed ]] || status=1
done
exit $status
