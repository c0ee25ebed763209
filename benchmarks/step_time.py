"""Step time and peak memory as ratios to fused Adam's on the stock layer."""

import argparse

from workload import DEVICE, Shape, peak_bytes, step_seconds

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="+", metavar="LENGTH,BATCH,HIDDEN")
    parser.add_argument("--cycles", type=int, default=3, help="between roots; 0 for memory alone")
    parser.add_argument("--capture", default="auto")
    args = parser.parse_args()
    for text in args.shapes:
        shape = Shape(*map(int, text.split(",")))
        report = f"{text} on {DEVICE}:"
        if args.cycles:
            adam, kfac = step_seconds(shape, args.cycles, capture=args.capture)
            report += f" step {kfac * 1e3:.2f} ms / {adam * 1e3:.2f} ms = {kfac / adam:.3f};"
        adam, kfac = peak_bytes(shape, False), peak_bytes(shape, True)
        print(f"{report} peak {kfac >> 20} MiB / {adam >> 20} MiB = {kfac / max(adam, 1):.3f}")
