"""Train a character model with K-FAC's defaults and with a tuned AdamW, and plot both."""

import shutil
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory

from torch import nn

from kfac_gru import KFAC
from kfac_gru.compare import compare, load_task


def read_text(file: Path | None) -> str:
    """The file, or Python's language reference without the paragraphs that it repeats."""
    if file is None:
        paragraphs = (paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
        return "\n\n".join(dict.fromkeys(paragraphs))
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        sys.exit(f"error: {file} is not UTF-8 text; save it as UTF-8")


def demo(args: Namespace) -> None:
    text = read_text(args.text)
    task = load_task("text", text=text, steps=args.steps)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    print(f"A GRU on {len(text):,} characters, {task.steps} steps", flush=True)
    optimizers = []

    def kfac(model: nn.Module) -> KFAC:
        optimizers.append(KFAC(model, capture=args.capture))
        return optimizers[-1]

    result = compare(task, [], fixed={"kfac": kfac}, seeds=1, tuning_runs=5, progress=True)
    print(f"\n{optimizers[-1].summary()}\n\n{result}")
    with TemporaryDirectory() as folder:
        shutil.move(*result.plot(folder), args.out)
    print(f"\nThe plot is in {args.out}")


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--text", type=Path, metavar="FILE", help="UTF-8 text (default: Python's reference)")
    add(
        "--capture",
        choices=("auto", "gradients", "gates", "recompute"),
        default="auto",
        help="how K-FAC gets the gates' gradients (default: auto)",
    )
    add("--steps", type=int, default=300, help="steps of each run (default: 300)")
    add("--out", type=Path, default=Path("out/demo.png"), help="the plot (default: out/demo.png)")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error(f"--steps must be at least 1, got {args.steps}")
    try:
        demo(args)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
