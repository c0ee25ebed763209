"""A progress bar for one run."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(label: str, steps: int, shown: bool) -> Iterator[Callable[[int, float], None]]:
    """Yield a function that takes the step and the validation loss, and draws them on stderr."""
    if not shown:
        yield lambda step, loss: None
        return
    from tqdm import tqdm

    # A log file gets a line a run; a terminal gets a moving bar.
    with tqdm(desc=label, total=steps, unit="step", disable=None) as bar:
        last = "diverged"

        def show(step: int, loss: float) -> None:
            nonlocal last
            last = f"loss {loss:.4g} at step {step}"
            bar.set_postfix_str(f"loss {loss:.4g}", refresh=False)
            bar.update(step - bar.n)

        yield show
        if bar.disable:
            print(f"{label}: {last}", file=sys.stderr, flush=True)
