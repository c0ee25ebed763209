#!/usr/bin/env bash
# Everything that needs a GPU, from a plain checkout: benchmarks/gpu.sh [FOLDER FOR RESULTS]
# It goes on after a failure, and ends with a non-zero status if there was one.
set -uo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH="$PWD"
python=${PYTHON:-python}
out=${1:-out/gpu}
mkdir -p "$out"
status=0
run() { "$python" "$@" 2>&1 | tee -a "$out/log.txt" || status=1; }

run -m tests.record_reserve "$out/reserve"
run -m pytest -q -m gpu
run benchmarks/step_time.py 100,64,256 128,256,1024
run benchmarks/step_time.py 100,64,256 --capture gates
run -m kfac_gru compare --text "${TEXT:?set TEXT to a text file}" --hidden 512 --layers 2 \
  --optimizers kfac --out "$out/compare"
exit $status
