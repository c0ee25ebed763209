"""The files behind the built-in tasks."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

from ._errors import SetupError, require


@dataclass(frozen=True)
class Source:
    """A published file: its place in a data folder, its address and its hash."""

    path: str
    url: str
    sha256: str


_GITHUB = "https://raw.githubusercontent.com"
_VOWELS = (
    f"{_GITHUB}/sktime/sktime/7bd7d1620c0656f3210eeb850bb1c0034159ee47"
    "/sktime/datasets/data/JapaneseVowels"
)
SOURCES = {
    "text": Source(
        "tinyshakespeare/input.txt",
        f"{_GITHUB}/karpathy/char-rnn/6f9487a6fe5b420b7ca9afb0d7c078e37c1d1b4e"
        "/data/tinyshakespeare/input.txt",
        "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed",
    ),
    "chorales": Source(
        "jsb/jsb-chorales-quarter.json",
        f"{_GITHUB}/czhuang/JSB-Chorales-dataset/9a7f733ddb4ed91f48da64ac7f0f621c34aadd4d"
        "/jsb-chorales-quarter.json",
        "2db9329f1881a1d3f49703ec556bf1d6f84b4f6c1d702c156536e93cf31e1c91",
    ),
    "etth1": Source(
        "etth1/ETTh1.csv",
        f"{_GITHUB}/zhouhaoyi/ETDataset/1d16c8f4f943005d613b5bc962e9eeb06058cf07"
        "/ETT-small/ETTh1.csv",
        "f18de3ad269cef59bb07b5438d79bb3042d3be49bdeecf01c1cd6d29695ee066",
    ),
    "vowels-train": Source(
        "japanese_vowels/JapaneseVowels_TRAIN.ts",
        f"{_VOWELS}/JapaneseVowels_TRAIN.ts",
        "68a430eabd919cc77f40b1f5f3bc0dcafacc1486bca9260785aeb7d262cc78cd",
    ),
    "vowels-test": Source(
        "japanese_vowels/JapaneseVowels_TEST.ts",
        f"{_VOWELS}/JapaneseVowels_TEST.ts",
        "b3d41d6a0ca3bcad3afb9ca7d4365382aa51341e2e58bae2a574babdda5b9462",
    ),
}


def read_text(path: Path) -> str:
    """Read UTF-8 text, with or without a byte-order mark and with any line endings."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise SetupError(
            f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8"
        ) from error


def read_source(source: Source, folder: Path | None) -> str:
    """Read a published file from `folder`, or with none from a cache filled by downloading."""
    if folder is None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        path = cache / "kfac-gru" / source.path
        if not path.exists():
            _download(source, path)
    else:
        path = folder / source.path
    text = read_text(path)
    if digest(text) != source.sha256:
        raise SetupError(f"{path} has the wrong SHA-256; replace it with {source.url}")
    return text


def digest(text: str) -> str:
    """The SHA-256 of decoded text, which is that of the file if it has Unix line endings."""
    return hashlib.sha256(text.encode()).hexdigest()


def _download(source: Source, path: Path) -> None:
    require("plot", "pooch")
    import pooch

    try:
        pooch.retrieve(source.url, source.sha256, path.name, path.parent)
    except ValueError as error:
        raise SetupError(f"the download from {source.url} has the wrong SHA-256") from error
    except OSError as error:
        raise SetupError(
            f"cannot download {source.url} ({error}); "
            f"save it as DIR/{source.path} and pass --data DIR"
        ) from error
