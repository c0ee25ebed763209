"""Tasks of up to 3,000 steps, on ordinary models of stock layers with stock initialisation.

The ordinary ones are split for good. A default may be chosen on `CHOOSE`, and is then run once on
`CONFIRM`.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path

from kfac_gru.compare import Task

from . import (
    abjad,
    capitals,
    cloze,
    codec,
    countdown,
    declip,
    denoise,
    digits,
    endings,
    finetune,
    foresight,
    handwritten,
    language,
    lengths,
    linear,
    matching,
    merged,
    mixture,
    noiseless,
    phonemes,
    pointer,
    ppo,
    quantiles,
    rare,
    scarce,
    sensors,
    spaces,
    spectra,
    spelling,
    stress,
    swapped,
    tagger,
    typos,
    upcoming,
    upsample,
    waveform,
)

CHOOSE = (
    *("characters", "words", "tagger", "hybrid", "finetune", "ppo", "tied", "phonemes", "digits"),
    *("stress", "cloze", "waveform", "spelling", "denoise", "spaces", "bandwidth", "keywords"),
    *("letters", "gaps", "residual"),
)
CONFIRM = (
    *("sounds", "typos", "lengths", "sensors", "endings", "countdown", "quantiles", "capitals"),
    *("declip", "codec", "abjad", "upsample", "swapped", "matching", "mixture", "foresight"),
    *("merged", "upcoming", "pointer"),
)
#: Each has one trait that the ordinary tasks lack.
SPECIAL = ("rare", "units", "teacher", "pendulum", "batch512", "epochs512", "wide", "scarce")
#: A GRU written with `@`: plain, with weight drop, and with layer normalization.
HANDWRITTEN = ("byhand", "weightdrop", "layernorm", "wavedrop", "wavenorm")
#: Linear recurrences, with gates, selection or complex poles.
LINEAR = ("mingru", "selective", "poles")
#: Tasks that are there to show training with no scheduler.
UNSCHEDULED = ("scarce",)

_BUILDERS: dict[str, Callable[[Path], Task]] = {
    "characters": language.characters,
    "words": language.words,
    "tagger": tagger.task,
    "hybrid": language.hybrid,
    "finetune": finetune.task,
    "forgetting": finetune.forgetting,
    "ppo": lambda data: ppo.task(),
    "tied": language.tied,
    "phonemes": phonemes.task,
    "digits": digits.task,
    "stress": stress.task,
    "cloze": cloze.task,
    "waveform": waveform.task,
    "spelling": spelling.task,
    "denoise": denoise.task,
    "spaces": spaces.task,
    "rare": rare.task,
    "units": spectra.units,
    "teacher": lambda data: noiseless.teacher(),
    "pendulum": lambda data: noiseless.pendulum(),
    "batch512": language.batch512,
    "epochs512": language.epochs512,
    "wide": language.wide,
    "scarce": scarce.task,
    "byhand": partial(handwritten.characters, "byhand"),
    "weightdrop": partial(handwritten.characters, "weightdrop", drop=0.2),
    "layernorm": partial(handwritten.characters, "layernorm", norm=True),
    "wavedrop": partial(handwritten.speech, "wavedrop", drop=0.2),
    "wavenorm": partial(handwritten.speech, "wavenorm", norm=True),
    "mingru": linear.mingru,
    "selective": linear.selective,
    "poles": linear.poles,
    "bandwidth": spectra.bandwidth,
    "keywords": spectra.keywords,
    "letters": language.letters,
    "gaps": spectra.gaps,
    "residual": language.residual,
    "sounds": language.sounds,
    "typos": typos.task,
    "lengths": lengths.task,
    "sensors": sensors.task,
    "endings": endings.task,
    "countdown": countdown.task,
    "quantiles": quantiles.task,
    "capitals": capitals.task,
    "declip": declip.task,
    "codec": codec.task,
    "abjad": abjad.task,
    "upsample": upsample.task,
    "swapped": swapped.task,
    "matching": matching.task,
    "mixture": mixture.task,
    "foresight": foresight.task,
    "merged": merged.task,
    "upcoming": upcoming.task,
    "pointer": pointer.task,
}
# The search for AdamW's rate and weight decay starts here, at its best, to save it some runs.
_STARTS = {
    "characters": (0.02, 0.1),
    "tagger": (0.08, 0.3),
    "hybrid": (0.005, 0.03),
    "finetune": (0.005, 0.0),
    "forgetting": (0.005, 0.0),  # That of "finetune".
    "phonemes": (0.005, 0.03),
    "digits": (0.005, 0.1),
    "cloze": (0.005, 0.01),
    "waveform": (0.01, 0.01),
    "denoise": (0.02, 0.03),
    "spaces": (0.02, 0.1),
    "rare": (0.0025, 0.03),
    "units": (0.005, 0.1),
    "teacher": (0.08, 0.0),
    "pendulum": (0.02, 0.0),
    "batch512": (0.04, 0.1),
    "epochs512": (0.08, 0.1),
    "scarce": (0.005, 0.3),
    "wide": (0.005, 0.1),
    "byhand": (0.02, 0.1),
    "weightdrop": (0.02, 0.1),
    "layernorm": (0.02, 0.1),
    "wavedrop": (0.01, 0.01),
    "wavenorm": (0.01, 0.01),
    "mingru": (0.005, 0.01),
    "selective": (0.02, 0.3),
    "poles": (0.02, 0.01),
    "merged": (0.01, 0.01),
    "upcoming": (0.01, 0.03),
    "pointer": (0.01, 0.03),
}


def load(name: str, data: str | PathLike[str]) -> Task:
    """Build a task from the files in the folder `data`.

    Besides those of the lists there is "forgetting": "finetune", validated on the old text.
    """
    if name not in _BUILDERS:
        raise ValueError(f"unknown task '{name}'; choose from {', '.join(_BUILDERS)}")
    rate, decay = _STARTS.get(name, (0.01, 0.1))
    return replace(_BUILDERS[name](Path(data)), rate=rate, weight_decay=decay)
