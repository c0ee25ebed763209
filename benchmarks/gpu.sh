#!/usr/bin/env bash
# Everything that needs a GPU, from a plain checkout: benchmarks/gpu.sh [FOLDER FOR RESULTS]
# Each part has a time limit, and all end within ten minutes. It goes on after a failure, and ends
# with a non-zero status if there was one. A test that is skipped counts as a failure.
# TEXT may name a text file for the last part. REHEARSE=1 runs each part on the CPU, at a tiny size.
set -uo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH="$PWD" PYTHONUNBUFFERED=1
export LAUNCH_SECONDS=90 # A job that hangs shows its output before its part is cut short.
python=${PYTHON:-python}
out=${1:-out/gpu}
mkdir -p "$out"
status=0
say() { echo "$@" | tee -a "$out/log.txt"; }
run() {
  local left=$((585 - SECONDS))
  local limit=$((left < 1 ? 1 : left < $1 ? left : $1))
  timeout --kill-after 5 "$limit" "$python" "${@:2}" 2>&1 | tee -a "$out/log.txt" && return
  say "FAILED with status $?, where 124 is the limit of $limit s: ${*:2}"
  status=1
}

build=(build_ext --inplace) record=() shapes=(100,64,256 128,256,1024) size=()
first=(--first 300) steady=(--cycles 1)
tests=(-m pytest -q -m gpu --no-skips --at-once --tb=short -o faulthandler_timeout=100)
if [[ -n ${REHEARSE:-} ]]; then
  build=(--version) record=(--stand-in) tests+=(--collect-only) shapes=(2,2,4) first=(--first 3)
  size=(--batch 8 --hidden 4 --steps 4 --tuning-runs 1)
fi

run 60 setup.py --quiet "${build[@]}"
run 30 -m tests.record_reserve "$out/reserve" "${record[@]}"
run 200 "${tests[@]}" --ignore tests/distributed
say "A whole step over fused Adam's, for which the goal is 1.05:"
for layer in "" --lstm; do
  run 45 benchmarks/step_time.py "${shapes[@]}" $layer "${first[@]}" --peers stock --no-memory
  run 25 benchmarks/step_time.py "${shapes[@]}" $layer "${steady[@]}" --peers stock --no-memory
done
run 150 "${tests[@]}" tests/distributed
run 160 benchmarks/large_batch.py "${size[@]}" ${TEXT:+--text "$TEXT"}
exit $status
