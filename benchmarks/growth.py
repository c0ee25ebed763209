"""How time and memory grow when one size is multiplied by ten, for Adam and for K-FAC."""

from dataclasses import replace

from workload import Run, Shape, peak_bytes, step_seconds

BASE = Shape(length=32, batch=32, hidden=64, vocabulary=500)


def kept_bytes(shape: Shape) -> int:
    """Count the tensors that K-FAC keeps between steps."""

    def count(value: object) -> int:
        return (
            sum(map(count, value.values()))
            if isinstance(value, dict)
            else getattr(value, "nbytes", 0)
        )

    run = Run(shape, True)
    run.seconds(1)
    return count(run.optimizer.state_dict())


if __name__ == "__main__":
    print("| Ten times | Adam, ms | K-FAC, ms | Ratio | Adam, MiB | K-FAC, MiB | Kept, MiB |")
    print("| --- " * 7 + "|")
    for name in (None, "length", "batch", "hidden", "vocabulary"):
        shape = replace(BASE, **{name: 10 * getattr(BASE, name)}) if name else BASE
        adam, kfac = step_seconds(shape, cycles=1)
        peaks = " | ".join(str(peak_bytes(shape, flag) >> 20) for flag in (False, True))
        times = f"{adam * 1e3:.1f} | {kfac * 1e3:.1f} | {kfac / adam:.2f}"
        print(f"| {name or 'nothing'} | {times} | {peaks} | {kept_bytes(shape) / 2**20:.1f} |")
