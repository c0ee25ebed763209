#!/usr/bin/env bash
# Everything that needs a GPU, from a plain checkout: benchmarks/gpu.sh [FOLDER FOR RESULTS]
# Each part has a time limit, and those add up to under ten minutes. It goes on after a failure, and
# ends with a non-zero status if there was one. TEXT may name a text file for the last part.
set -uo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH="$PWD"
python=${PYTHON:-python}
out=${1:-out/gpu}
mkdir -p "$out"
status=0
run() { timeout "$1" "$python" "${@:2}" 2>&1 | tee -a "$out/log.txt" || status=1; }

run 60 setup.py --quiet build_ext --inplace
run 25 -m tests.record_reserve "$out/reserve"
run 240 -m pytest -q -m gpu
run 80 benchmarks/step_time.py 100,64,256 128,256,1024 --peers stock
run 25 benchmarks/step_time.py 100,64,256 --peers stock --capture gates --no-memory
run 25 benchmarks/layers.py
if [[ -z ${TEXT:-} ]]; then
  TEXT=$out/text.txt
  "$python" -X utf8 -c 'from pydoc_data.topics import topics; print(*topics.values())' >"$TEXT"
fi
run 130 -c '
import sys
from kfac_gru.compare import compare, load_task
text = open(sys.argv[1], encoding="utf-8-sig").read()
print(compare(load_task("text", text=text, hidden=512, layers=2), seeds=1, tuning_runs=6))' "$TEXT"
exit $status
