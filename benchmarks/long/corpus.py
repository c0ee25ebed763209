"""The data files, and their text as windows of codes."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Generator, Tensor

Rows = tuple[Tensor, ...]

SHAKESPEARE = "tinyshakespeare/input.txt"
WIKI_TRAIN, WIKI_HELD_OUT = "wikitext2/test.txt", "wikitext2/valid.txt"
DICTIONARY = "cmudict/cmudict.dict"
RECORDINGS = "spoken_digits/recordings.zip"
READINGS = "etth1/ETTh1.csv"
# The start of each file's SHA-256. The saved runs of the rivals hold for these files only.
_DIGESTS = {
    SHAKESPEARE: "86c4e6aa9db7c042",
    WIKI_TRAIN: "d790b833ef8cf03a",
    WIKI_HELD_OUT: "f0737ed31fc13290",
    DICTIONARY: "81917843c7f44ce2",
    RECORDINGS: "b9d37228bf33e91a",
    READINGS: "f18de3ad269cef59",
}


def read(data: Path, name: str) -> bytes:
    content = (data / name).read_bytes()
    if not hashlib.sha256(content).hexdigest().startswith(_DIGESTS[name]):
        raise ValueError(f"{data / name} is not the published file: see benchmarks/README.md")
    return content


def dictionary(data: Path) -> list[tuple[str, list[str]]]:
    """Each word with its phonemes."""
    lines = read(data, DICTIONARY).decode().splitlines()
    return [(word, spoken) for word, *spoken in (line.partition("#")[0].split() for line in lines)]


def readings(data: Path) -> Tensor:
    """ETTh1's hours by its 7 channels, each over its standard deviation."""
    lines = read(data, READINGS).decode().splitlines()[1:]
    series = torch.tensor([[*map(float, line.split(",")[1:])] for line in lines])
    return series / series.std(0)


def coder(training: Sequence[str], size: int) -> Callable[[Sequence[str]], Tensor]:
    """Code the commonest symbols of `training` from 1 to `size` - 1, and any other as 0."""
    common = Counter(training).most_common(size - 1)
    index = {symbol: code for code, (symbol, _) in enumerate(common, start=1)}
    return lambda symbols: torch.tensor([index.get(symbol, 0) for symbol in symbols])


def epochs(codes: Tensor, batch: int, length: int) -> Callable[[Generator], Iterator[Tensor]]:
    """Shuffled ``(batch, ..., length)`` windows that cover `codes` once, from a new offset."""

    def epoch(generator: Generator) -> Iterator[Tensor]:
        offset = int(torch.randint(length, (), generator=generator))
        windows = codes[offset:].unfold(0, length, length)
        return (windows[rows] for rows in shuffled(len(windows), batch, generator))

    return epoch


def split(
    columns: Sequence[Tensor], batch: int, held_out: int, held_out_batch: int
) -> tuple[Callable[[Generator], Iterator[Rows]], list[Rows]]:
    """An epoch of shuffled batches, and the batches of a fixed random part that it leaves out."""
    order = torch.randperm(len(columns[0]), generator=Generator().manual_seed(0))
    validation, train = order.tensor_split([held_out])

    def pick(rows: Tensor) -> Rows:
        return tuple(column[rows] for column in columns)

    def epoch(generator: Generator) -> Iterator[Rows]:
        return map(pick, train[shuffled(len(train), batch, generator)])

    return epoch, [*map(pick, validation.split(held_out_batch))]


def shuffled(count: int, batch: int, generator: Generator) -> Tensor:
    """Indices below `count`, one full batch a row."""
    return torch.randperm(count, generator=generator)[: count - count % batch].view(-1, batch)


def sample(codes: Tensor, batches: int, batch: int, length: int) -> list[Tensor]:
    """Batches of windows, evenly spaced over `codes`."""
    windows, count = codes.unfold(0, length, length), batches * batch
    return list(windows[torch.arange(count) * len(windows) // count].split(batch))
