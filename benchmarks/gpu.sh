#!/usr/bin/env bash
# Everything that needs a GPU, from a plain checkout: benchmarks/gpu.sh [FOLDER FOR RESULTS]
# Each part has a time limit, and those add up to under ten minutes. It goes on after a failure, and
# ends with a non-zero status if there was one. A test that is skipped counts as a failure.
# TEXT may name a text file for the last part. REHEARSE=1 runs each part on the CPU, at a tiny size.
set -uo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH="$PWD"
python=${PYTHON:-python}
out=${1:-out/gpu}
mkdir -p "$out"
status=0
run() { timeout "$1" "$python" "${@:2}" 2>&1 | tee -a "$out/log.txt" || status=1; }

build=(build_ext --inplace) record=() tests=() shapes=(100,64,256 128,256,1024) size=()
if [[ -n ${REHEARSE:-} ]]; then
  build=(--version) record=(--stand-in) tests=(--collect-only -q) shapes=(2,2,4 --first 3)
  size=(--batch 8 --hidden 4 --steps 4 --tuning-runs 1)
fi

run 60 setup.py --quiet "${build[@]}"
run 30 -m tests.record_reserve "$out/reserve" "${record[@]}"
run 260 -m pytest -q -m gpu --no-skips "${tests[@]}"
echo "A whole step over fused Adam's, for which the goal is 1.05:"
run 80 benchmarks/step_time.py "${shapes[@]}" --peers stock --no-memory
run 160 benchmarks/large_batch.py "${size[@]}" ${TEXT:+--text "$TEXT"}
exit $status
