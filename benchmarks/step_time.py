"""K-FAC's mean step time and peak memory, as ratios to fused Adam's."""

import argparse

from workload import DEVICE, Run, Shape, peak_bytes, steady_seconds, step_seconds

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("shapes", nargs="+", metavar="LENGTH,BATCH,HIDDEN[,WORDS[,LAYERS]]")
    add("--cycles", type=int, default=3, help="between roots; 0 for memory alone")
    add("--first", type=int, metavar="STEPS", help="time the first steps, not the steady state")
    add("--peers", nargs="+", choices=("kernels", "stock"), default=["kernels", "stock"])
    add("--lstm", action="store_true")
    add("--no-memory", action="store_true")
    add("--capture", default="auto")
    args = parser.parse_args()
    for text in args.shapes:
        shape, parts = Shape(*map(int, text.split(",")), is_lstm=args.lstm), []
        if args.cycles:
            for kind in ("kfac", *args.peers) if args.first else ():  # Load libraries and kernels.
                Run.on_text(Shape(2, 2, 2, is_lstm=args.lstm), kind).train(3)
            runs = [Run.on_text(shape, "kfac", capture=args.capture)]
            runs += [Run.on_text(shape, peer) for peer in args.peers]
            ours, *peers = (
                step_seconds(runs, args.first) if args.first else steady_seconds(runs, args.cycles)
            )
            parts.append(f"step {ours * 1e3:.2f} ms")
            parts += [
                f"{ours / t:.2f} of Adam's on {p}" for p, t in zip(args.peers, peers, strict=True)
            ]
        if not args.no_memory:
            adam, kfac = peak_bytes(shape, "stock"), peak_bytes(shape, "kfac")
            parts.append(f"peak {kfac >> 20} MiB / {adam >> 20} MiB = {kfac / max(adam, 1):.2f}")
        what = f"{'LSTM' if args.lstm else 'GRU'} {text}"
        when = f", the first {args.first} steps" if args.first else ""
        print(f"{what} on {DEVICE}{when}: {', '.join(parts)}", flush=True)
