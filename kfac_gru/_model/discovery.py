"""Find the modules that bare parameters belong to.

A tensor does not know its module, so the garbage collector's list of live objects is searched.
That takes about 0.1 s, and happens only when an optimizer is given parameters that it cannot place.
"""

import gc
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .. import _torch
from .._layers import capture_type


def _live_modules() -> list[nn.Module]:
    gc.collect()  # Else a wrapper that was dropped long ago could be found.
    # Not isinstance: it would wake lazy objects and dead proxies.
    found = [item for item in gc.get_objects() if issubclass(type(item), nn.Module)]
    return [module for module in found if _torch.is_built(module)]


def has_forward(module: nn.Module) -> bool:
    """Tell whether a module can be called, as a list of parameters cannot."""
    return (
        isinstance(module, torch.jit.ScriptModule) or type(module).forward is not nn.Module.forward
    )


def find_models(parameters: Iterable[Tensor]) -> list[nn.Module]:
    """Return the fewest and smallest modules that hold all the layers that own ``parameters``."""
    places = {id(parameter): place for place, parameter in enumerate(parameters)}
    holders: dict[int, list[nn.Module]] = {}
    parents: dict[int, list[nn.Module]] = {}
    for module in _live_modules():
        for key in places.keys() & map(id, _torch.own_parameters(module).values()):
            holders.setdefault(places[key], []).append(module)
        for child in _torch.own_children(module).values():
            parents.setdefault(id(child), []).append(module)

    # Below each module, the owners that it holds, each with the place of one of its parameters.
    below: dict[nn.Module, set[tuple[int, int]]] = {}
    for place, modules in holders.items():
        layers = [module for module in modules if capture_type(module)]
        for owner in layers or modules:
            claim, pending = (place, id(owner) if layers else 0), [owner]
            while pending:
                if claim not in below.setdefault(module := pending.pop(), set()):
                    below[module].add(claim)
                    pending += parents.get(id(module), [])

    def size(module: nn.Module) -> tuple[bool, int]:
        """A list of parameters counts as larger than the module that uses them."""
        return isinstance(module, nn.ParameterList | nn.ParameterDict), len([*module.modules()])

    models = []
    while below:  # The order must not depend on addresses: all ranks have to find the same.
        best = min(below, key=lambda m: (-len(below[m]), min(below[m])[0], size(m)))
        models.append(best)
        covered = below[best]
        below = {module: rest for module, all_ in below.items() if (rest := all_ - covered)}
    return models


def find_wrapper(parameters: Iterable[Tensor]) -> DistributedDataParallel | None:
    """Return a DistributedDataParallel module that holds any of ``parameters``."""
    ours = set(parameters)
    wrappers = (m for m in _live_modules() if isinstance(m, DistributedDataParallel))
    return next((m for m in wrappers if not ours.isdisjoint(m.parameters())), None)
