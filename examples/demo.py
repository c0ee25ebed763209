"""Train a character model with K-FAC's defaults and with a tuned AdamW, and plot both."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from pydoc_data.topics import topics

from torch import nn

from kfac_gru import KFAC
from kfac_gru.compare._cli import positive
from kfac_gru.compare._errors import SetupError, require
from kfac_gru.compare._files import read_text
from kfac_gru.compare._optimizers import FIRST_RATE, built_in
from kfac_gru.compare._plot import plot_curves
from kfac_gru.compare._progress import progress_bar
from kfac_gru.compare._ranks import Ranks, choose_device
from kfac_gru.compare._search import best_rate, tune
from kfac_gru.compare._tables import table
from kfac_gru.compare._tasks import load
from kfac_gru.compare._train import Curve, train, warm_up


def default_text() -> str:
    """Python's language reference, without the paragraphs that several of its topics repeat."""
    paragraphs = (paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs))


def demo(args: Namespace) -> None:
    require("plot", "matplotlib", "tqdm")
    text = read_text(args.text) if args.text else default_text()
    task = load("text", text=text, steps=args.steps)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    ranks = Ranks(choose_device(None, None))
    print(f"A GRU on {len(text):,} characters, {task.steps} steps on {ranks.device}", flush=True)

    optimizers = []

    def kfac(model: nn.Module) -> KFAC:
        optimizers.append(KFAC(model, capture=args.capture))
        return optimizers[-1]

    warm_up(task, kfac, ranks)
    with progress_bar("K-FAC, untuned", task.steps, shown=True) as show:
        ours = train(task, kfac, ranks=ranks, progress=show)

    adamw, runs = built_in("adamw"), {}

    def try_adamw(rate: float) -> Curve:
        with progress_bar(f"AdamW, rate {rate:g}", task.steps, shown=True) as show:
            runs[rate] = train(task, adamw.at(rate), ranks=ranks, progress=show)
        return runs[rate]

    warm_up(task, adamw.at(FIRST_RATE), ranks)
    rate = best_rate(tune(try_adamw, 2 * FIRST_RATE))

    curves = {f"AdamW, best of {len(runs)} rates ({rate:g})": runs[rate], "K-FAC, untuned": ours}
    target = runs[rate].best
    header = ["optimizer", "validation loss", "all training", f"to AdamW's best, {target:.3f}"]
    print(f"\n{optimizers[-1].summary()}\n")
    print(table(header, [[name, *cells(curve, target)] for name, curve in curves.items()]))
    plot_curves("Character model", {name: [c] for name, c in curves.items()}, target, args.out)
    print(f"\nThe plot is in {args.out}")


def cells(curve: Curve, target: float) -> list[str]:
    cost, hit = "{} steps, {:.1f} s".format, curve.reach(target)
    return [
        f"{curve.best:.3f}",
        "diverged" if curve.diverged else cost(curve.steps[-1], curve.seconds[-1]),
        "not reached" if hit is None else cost(*hit),
    ]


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
    add("--steps", type=positive, default=300, help="steps of each run (default: 300)")
    add("--out", type=Path, default=Path("out/demo.png"), help="the plot (default: out/demo.png)")
    try:
        demo(parser.parse_args())
    except (SetupError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
