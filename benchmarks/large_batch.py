"""Steps and seconds to tuned AdamW's loss on text, at a large batch."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

from kfac_gru.compare import compare, load_task

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--text", type=Path, help="by default Python's own help pages")
    add("--batch", type=int, default=512)
    add("--hidden", type=int, default=256)
    add("--steps", type=int, default=300)
    add("--tuning-runs", type=int, default=6)
    args = parser.parse_args()
    text = args.text.read_text(encoding="utf-8-sig") if args.text else " ".join(topics.values())
    task = load_task("text", text=text, hidden=args.hidden, batch=args.batch, steps=args.steps)
    print(compare(task, seeds=1, tuning_runs=args.tuning_runs))
