#!/usr/bin/env bash
# Install from a wheel and from a git URL into a fresh environment outside the checkout, and run the quickstart.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

"${PYTHON:-python$(cat "$checkout/.python-version")}" -m venv env
env/bin/pip wheel --quiet --no-deps --wheel-dir dist "$checkout"
for source in dist/*.whl "git+file://$checkout"; do
    env/bin/pip install --quiet --constraint "$checkout/constraints.txt" "$source"
    env/bin/rerank-ray build
    test -s runs/quickstart/report.html
    test -s runs/quickstart/model/model.safetensors
    env/bin/rerank-ray build --config quickstart --dry-run | grep 'train: up to date'
    rm -rf runs
    env/bin/pip uninstall --quiet --yes rerank-ray
    echo "Installed and ran: $source"
done
