"""Checks for every rank: python -m tests.distributed.ranks mpi|ddp DEVICE FOLDER CHECK...

Under MPI, a check named ``gloo:CHECK`` sends its gradients as GPUs do, with Gloo in NCCL's place.
"""

import copy
import gc
import itertools
import os
import pickle
import signal
import sys
import threading
import time
import warnings
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import prune

from kfac_gru import KFAC, fisher
from kfac_gru._step import gradients
from kfac_gru.distributed import _flights, _mpi, _overlap, _own_group, _routes, local_device

from .. import loops
from ..kinds import LAYERS, builder
from ..loops import Model, assert_identical, assert_same, loss_of

BACKEND, DEVICE, FOLDER, *CHECKS = sys.argv[1:]
STEPS = range(12)
if BACKEND == "mpi":
    from mpi4py import MPI

    COMM = MPI.COMM_WORLD
    RANK, SIZE = COMM.Get_rank(), COMM.Get_size()
    assert local_device(COMM).type == ("cuda" if torch.cuda.is_available() else "cpu")
else:
    dist.init_process_group("gloo")  # NCCL does not let two ranks share a GPU.
    RANK, SIZE = dist.get_rank(), dist.get_world_size()


def build(kind=Model, unused=False, **settings):
    """Each rank starts from weights of its own."""
    model = loops.new_model(kind, seed=RANK).to(DEVICE)
    if BACKEND == "mpi":
        return model, KFAC(model, comm=COMM, **settings)
    model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=unused)
    return model, KFAC(model, **settings)


def alone(backward=loops.backward, kind=Model, steps=STEPS, **settings):
    model = loops.new_model(kind).to(DEVICE)
    own = {"comm": MPI.COMM_SELF} if BACKEND == "mpi" else {}
    return loops.run(model, KFAC(model, **own, **settings), steps, backward)


def quietly():
    return warnings.catch_warnings(action="ignore")


def shard(model, words):
    loops.backward(model, words.chunk(SIZE)[RANK])


def assert_replicas_identical(tensors):
    tensors, gathered = [tensor.detach().cpu() for tensor in tensors], [None] * SIZE
    if BACKEND == "mpi":
        gathered = COMM.allgather(tensors)
    else:
        dist.all_gather_object(gathered, tensors)
    assert_identical(tensors, gathered[0])


def assert_matches(model, expected):
    assert_replicas_identical(model.parameters())
    assert_same(model, expected)


def every_recipe_and_placement():
    for recipe in loops.RECIPES:
        expected = alone(recipe=recipe)
        ways = itertools.product(["all", "layer", "root"], [False, True])
        # Placement is the same code under both back ends, so DDP tries only two of the ways.
        for placement, share in list(ways)[:: 1 if BACKEND == "mpi" else 3]:
            model, optimizer = build(
                recipe=recipe, placement=placement, share_preconditioning=share
            )
            assert_matches(loops.run(model, optimizer, STEPS, shard), expected)


def sampled_float32():
    model, optimizer = build(sample_rows=4)
    if BACKEND == "mpi":
        model.float()
    loops.run(model, optimizer, range(30), shard)
    optimizer.flush()
    assert_replicas_identical(loops.snapshot(model, optimizer))


def every_layer_kind():
    for kind in map(builder, LAYERS):
        model, optimizer = build(kind, recipe="natural")
        expected = alone(kind=kind, steps=range(4), recipe="natural")
        assert_matches(loops.run(model, optimizer, range(4), shard), expected)


def uneven_and_empty_shards():
    def uneven(model, words):
        sizes = [*range(1, SIZE), 12 - sum(range(SIZE))]
        if words[0, 0] % 2:
            sizes = [0, sizes[0] + sizes[1], *sizes[2:]]
        own = words.split(sizes)[RANK]
        if len(own) or words[0, 1] % 2:
            loops.backward(model, own)
        optimizer.average_gradients(weight=len(own))

    for recipe in ("default", "natural"):
        model, optimizer = build(recipe=recipe)
        assert_matches(loops.run(model, optimizer, STEPS, uneven), alone(recipe=recipe))


class Branched(Model):
    def __init__(self):
        super().__init__()
        self.branch, self.spare = nn.Linear(loops.WORDS, loops.WORDS), nn.Linear(2, 2)

    def forward(self, words, branch):
        return self.branch(super().forward(words)) if branch else super().forward(words)


def a_layer_that_one_rank_uses():
    def part(model, words, rank):
        own = words.chunk(SIZE)[rank][:, : 5 - rank]  # The lengths differ as well.
        return loss_of(model(own, rank == 1), own)

    def whole(model, words):
        (sum(part(model, words, rank) for rank in range(SIZE)) / SIZE).backward()

    model, optimizer = build(Branched, unused=True, recipe="natural", weight_decay=0.1)
    loops.run(model, optimizer, STEPS, lambda m, words: part(m, words, RANK).backward())
    assert_matches(model, alone(whole, Branched, recipe="natural", weight_decay=0.1))


def a_head_on_one_rank_only():
    """Where the branch follows it, the layer called ``head`` is a hidden one."""

    def halves(model, words, deep, own=range(SIZE)):
        shards = words.chunk(SIZE)
        (sum(loss_of(model(shards[i], i == deep), shards[i]) for i in own) / len(own)).backward()

    for deep in (0, SIZE - 1):  # One process comes to its calls in either order.
        both = partial(halves, deep=deep)
        model, optimizer = build(Branched, unused=True)
        loops.run(model, optimizer, STEPS[:4], partial(both, own=[RANK]))
        assert_matches(model, alone(both, Branched, STEPS[:4]))


def nan_on_one_rank():
    def poisoned(model, words):
        (loss_of(model(words), words) * (torch.nan if RANK == 1 else 1)).backward()

    # Between statistics, DDP on a GPU masks a bad step, which then counts in the timetable.
    settings = {"factor_interval": 1} if (BACKEND, DEVICE) == ("ddp", "cuda") else {}
    model, optimizer = build(**settings)
    with quietly():
        for step in STEPS:
            loops.run(model, optimizer, [step] * (step in (0, 7)), poisoned)
            loops.run(model, optimizer, [step], shard)
    assert "skipped: 2" in optimizer.summary()
    assert_matches(model, alone(**settings))


def an_ordinary_step_never_waits():
    """As on a GPU, where a bad step is masked. Ranks must agree on which steps those are."""

    def poisoned(model, words):
        (loss_of(model(words), words) * factor).backward()

    settings = {"factor_interval": 4, "inverse_interval": 8}
    model, optimizer = build(**settings)
    expected = loops.new_model().to(DEVICE)
    single = KFAC(expected, **settings)
    with patch.object(gradients, "_is_free_to_read", lambda _: False), quietly():
        for step in range(8):
            is_bad = step in (0, 3)  # The first is skipped, so steps 1 and 5 take statistics.
            factor = torch.nan if is_bad and RANK == 1 else 1
            poisoned(model, loops.batch(step).chunk(SIZE)[RANK].to(DEVICE))
            with nullcontext() if step in (0, 1, 5) else loops.NoWaiting():
                optimizer.step()
            optimizer.zero_grad()
            factor = torch.nan if is_bad else 1
            loops.run(expected, single, [step], poisoned)
        assert "steps: 7, skipped: 2" in optimizer.summary()
    assert_matches(model, expected)


def a_rank_looks_for_deserters_once_its_device_is_done():
    model, optimizer = build()
    with loops.NoWaiting():
        assert not optimizer._engine.ranks.deserted()
    with model.join(), pytest.raises(AssertionError, match="item"), loops.NoWaiting():
        optimizer._engine.ranks.deserted()


def overflow_on_one_rank():
    def clipped(model, words):
        loops.backward(model, words)
        nn.utils.clip_grad_norm_(model.parameters(), 0.3)

    for clip in (False, True):
        scaler = torch.amp.GradScaler(DEVICE, growth_interval=3)
        model, optimizer = build(recipe="natural", scaler=scaler)
        for step, factor in [
            (0, 1),
            (1, torch.inf if RANK == 1 else 1),
            *((s, 1) for s in STEPS[1:]),
        ]:
            words = loops.batch(step).chunk(SIZE)[RANK].to(DEVICE)
            scaler.scale(loss_of(model(words), words) * factor).backward()
            if clip:
                optimizer.average_gradients()
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.3)
            with quietly():
                scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        assert_matches(model, alone(clipped if clip else loops.backward, recipe="natural"))


def accumulation():
    def accumulate(model, words):
        own = words.chunk(SIZE)[RANK]
        for part, last in ((own[:1], False), (own[1:], True)):
            with nullcontext() if last or BACKEND == "mpi" else model.no_sync():
                (loss_of(model(part), part) * len(part) / len(own)).backward()

    model, optimizer = build(recipe="natural")
    assert_matches(loops.run(model, optimizer, STEPS, accumulate), alone(recipe="natural"))


def curvature_from_sampled_labels():
    def backward(model, words):
        with optimizer.curvature():
            fisher.cross_entropy(model(words)).backward()
        shard(model, words)

    model, optimizer = build()
    assert_replicas_identical(loops.run(model, optimizer, STEPS, backward).parameters())
    if BACKEND == "ddp":
        model, optimizer = build()
        logits = model(loops.batch(0).to(DEVICE))
        with optimizer.curvature():
            assert "forward pass of its own" in failure(logits.sum().backward)


def failure(action):
    try:
        action()
    except (TypeError, ValueError, RuntimeError) as error:
        return str(error)
    return "no error"


def different_models():
    message = failure(lambda: build(lambda: Model(width=8 + (RANK == 1))))
    assert "rank 0 has gru.weight_ih_l0 (24, 4)" in message, message
    assert "rank 1 has gru.weight_ih_l0 (27, 4)" in message, message


def wrapped_after_construction():
    model = loops.new_model().to(DEVICE)
    optimizer, wrapped = KFAC(model.parameters()), nn.parallel.DistributedDataParallel(model)
    assert_matches(loops.run(wrapped, optimizer, STEPS, shard), alone())


def pickled_under_ddp():
    model, optimizer = build()
    loops.run(model, optimizer, STEPS[:3], shard)
    assert_identical(pickle.loads(pickle.dumps(optimizer)).factors(), optimizer.factors())


def uneven_numbers_of_batches():
    model, optimizer = build(inverse_interval=2)
    for _ in range(2):
        batches = range(3 + 4 * (RANK == 1))
        if BACKEND == "ddp":
            with model.join():
                loops.run(model, optimizer, batches, shard)
        else:
            own = map(loops.batch, batches)
            while COMM.allreduce((words := next(own, None)) is not None):
                if words is not None:
                    shard(model, words.to(DEVICE))
                optimizer.average_gradients(weight=words is not None)
                optimizer.step()
                optimizer.zero_grad()
        optimizer.flush()
        assert_replicas_identical(loops.snapshot(model, optimizer))
    assert "steps: 14" in optimizer.summary()


def replicas_that_part():
    def late(model, words):
        shard(model, words)
        optimizer.average_gradients()
        shard(model, words)

    model, optimizer = build()
    optimizer.param_groups[0]["lr"] *= 1 + RANK
    assert "drifted apart" in failure(lambda: loops.run(model, optimizer, STEPS, shard))
    if BACKEND == "mpi":
        model, optimizer = build()
        assert "drifted apart" in failure(lambda: loops.run(model, optimizer, STEPS, late))


def gradients_averaged_by_hand():
    def by_hand(model, words):
        shard(model, words)
        for parameter in model.parameters():
            if BACKEND == "mpi":
                parameter.grad = COMM.allreduce(parameter.grad.cpu()).to(DEVICE)
            else:
                dist.all_reduce(parameter.grad)

    model = loops.new_model().to(DEVICE)
    with warnings.catch_warnings(record=True, action="always") as caught:
        message = failure(lambda: loops.run(model, KFAC(model), STEPS, by_hand))
    assert "drift" in message + "".join(str(warning.message) for warning in caught), message


def normed():
    return nn.Sequential(nn.Embedding(loops.WORDS, 4), nn.BatchNorm1d(5), nn.Linear(4, 7))


def batch_norm_is_as_under_ddp():
    model, optimizer = build(normed)
    assert_replicas_identical(loops.run(model, optimizer, STEPS, shard).state_dict().values())
    assert model[1].running_mean.all()


def diagnostics_on_one_rank():
    def asked(model, words):
        if RANK == 1:
            inner = getattr(model, "module", model)
            optimizer.diagnostics(loss_of(inner(own), own) for own in words.chunk(2))
        shard(model, words)

    states = []
    for backward in (shard, asked):
        model, optimizer = build(normed)
        states.append(loops.run(model, optimizer, STEPS[:4], backward).state_dict())
    assert_identical(*states)


def sharding_is_refused():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = fully_shard(nn.Linear(4, 4).to(DEVICE), mesh=init_device_mesh(DEVICE, (SIZE,)))
    assert "use DistributedDataParallel" in failure(lambda: KFAC(model))
    model = nn.parallel.DistributedDataParallel(loops.new_model().to(DEVICE))
    message = failure(lambda: ZeroRedundancyOptimizer(model.parameters(), KFAC))
    assert "in place of ZeroRedundancyOptimizer" in message, message


def low_rank_roots_are_shared():
    def wide():
        return Model(nn.GRU(4, 170, batch_first=True), 170)

    model, optimizer = build(wide)
    assert_matches(loops.run(model, optimizer, STEPS[:3], shard), alone(kind=wide, steps=STEPS[:3]))
    assert "rank 8" in optimizer.summary()


def different_settings():
    assert "rank 1 has inverse_interval=2" in failure(lambda: build(inverse_interval=1 + RANK))


def different_steps():
    model, optimizer = build()
    early = copy.deepcopy(optimizer.state_dict())
    loops.run(model, optimizer, STEPS[:1], shard)
    if RANK == 0:
        optimizer.load_state_dict(early)
    assert "on every rank" in failure(optimizer.step)


def buffers_are_broadcast():
    model = nn.BatchNorm1d(3).to(DEVICE, torch.bfloat16)
    model.running_mean += RANK + 1
    model.num_batches_tracked += 2**40 + 1 + RANK
    KFAC(model, comm=COMM)
    assert model.running_mean.tolist() == [1, 1, 1]
    assert model.num_batches_tracked == 2**40 + 1


def mpi_s_own_word_on_cuda_is_not_taken():
    library = SimpleNamespace(MPIX_Query_cuda_support=lambda: 1)
    on_gpu = SimpleNamespace(is_cpu=False, is_cuda=True)
    with patch("ctypes.CDLL", return_value=library), patch.dict(os.environ):
        os.environ.pop("KFAC_GRU_CUDA_AWARE_MPI", None)
        assert _mpi.MPICommunicator(COMM)._needs_mirror(on_gpu)
        os.environ["KFAC_GRU_CUDA_AWARE_MPI"] = "1"
        assert not _mpi.MPICommunicator(COMM)._needs_mirror(on_gpu)
        os.environ["KFAC_GRU_TRANSPORT"] = "tcp"
        assert "must be nccl, gloo or mpi, not 'tcp'" in failure(build)


def mirrors_and_chunks():
    """Take the path of an MPI that cannot reach the buffers, with a tiny limit on counts."""
    original = _mpi.MPICommunicator._needs_mirror, _mpi._MAX_COUNT
    _mpi.MPICommunicator._needs_mirror, _mpi._MAX_COUNT = lambda self, flat: True, 100
    model, optimizer = build(recipe="natural", inverse_interval=3)
    group = optimizer._engine.group

    def addresses():
        buffers = [*group._mirrors.values(), *(b._memory for b in group._buffers.values())]
        return [buffer.data_ptr() for buffer in buffers]

    loops.run(model, optimizer, STEPS[:1], shard)
    first = addresses()
    loops.run(model, optimizer, STEPS[1:], shard)
    assert addresses() == first
    _mpi.MPICommunicator._needs_mirror, _mpi._MAX_COUNT = original
    assert_matches(model, alone(recipe="natural", inverse_interval=3))


def sums_that_begin_during_backward():
    """Whatever a loop does, its gradients are those of one blocking sum."""

    def twice(model, words):
        shard(model, words)
        shard(model, words.flip(1))

    def edited(model, words):
        shard(model, words)
        model.head.weight.grad.data.mul_(1 + RANK)  # Autograd does not see this.

    def discarded(model, words):
        if RANK == 1:
            shard(model, words.flip(0))
            model.zero_grad()
        shard(model, words)

    def weighted(model, words):
        shard(model, words)
        optimizer.average_gradients(weight=1 + 2 * RANK)

    def frozen(model, words):
        shard(model, words)
        model.norm.requires_grad_(not model.norm.weight.requires_grad).zero_grad()

    def absent(model, words):
        if RANK:
            shard(model, words)

    for odd in (shard, twice, edited, discarded, weighted, frozen, absent):
        results = []
        for size in (10**9, 30):
            with (
                patch.multiple(_overlap, _BUCKET=size, _STEPS_FOR_A_MISS=1),
                patch.object(_flights, "_MESSAGE", 50),
            ):
                model, optimizer = build(recipe="natural")
                for step, backward in enumerate([shard, shard, odd, odd, odd, shard, shard]):
                    loops.run(model, optimizer, [step], backward)
                results.append(model)
        assert_matches(*results[::-1])
        overlap = optimizer._engine.group._overlap
        if DEVICE == "cpu" or not optimizer._engine.ranks.transport.startswith("MPI"):
            assert (overlap.misses == 0) == (odd in (shard, frozen, absent)), odd
            assert overlap.misses <= 3
            if RANK and odd is absent:  # The job must end, though this sum never does.
                shard(model, loops.batch(0).to(DEVICE))
                assert overlap._started
    assert_identical(pickle.loads(pickle.dumps(optimizer)).factors(), optimizer.factors())


@contextmanager
def new_flights():
    with patch.object(_flights, "_FLIGHTS", {}) as flights:
        yield
    _flights._FLIGHTS |= flights


def a_sum_may_reach_a_rank_that_has_dropped_its_optimizer():
    """Open MPI hands a freed communicator's messages to the next one, and crashes."""
    with patch.object(_overlap, "_BUCKET", 30):
        model, optimizer = build()
        loops.run(model, optimizer, STEPS[:2], shard)
    if RANK == 0:
        del optimizer
        gc.collect()
    COMM.Barrier()
    if RANK:
        shard(model, loops.batch(2).to(DEVICE))
        time.sleep(0.05)
    COMM.Barrier()
    assert all(MPI.COMM_SELF.Dup().size == 1 for _ in range(50))


def transport_of_a_run():
    model, optimizer = build(recipe="natural")
    loops.run(model, optimizer, STEPS[:4], shard)
    assert_matches(model, alone(steps=STEPS[:4], recipe="natural"))
    return optimizer._engine.ranks.transport


def the_transport_fits_the_devices():
    expected = "NCCL" if torch.cuda.device_count() >= SIZE else "MPI (ranks share a GPU)"
    expected = expected if DEVICE == "cuda" else "MPI"
    assert transport_of_a_run() == (
        expected if BACKEND == "mpi" else "DistributedDataParallel (gloo)"
    )


def a_group_of_one_rank():
    """With a single GPU, this is the only way to NCCL."""
    group, weight = _mpi.MPICommunicator(MPI.COMM_SELF), torch.ones(3, device=DEVICE)
    grads = {weight.requires_grad_(): torch.arange(3.0, device=DEVICE)}
    group.sum_gradients(grads, 1, torch.ones(1))
    assert grads[weight].tolist() == [0, 1, 2]
    assert group.transport == ("NCCL" if DEVICE == "cuda" else "Gloo")


def gradients_bypass_mpi_and_leave_during_backward():
    with patch.object(_overlap, "_BUCKET", 30):
        model, optimizer = build()
        loops.run(model, optimizer, STEPS[:2], shard)
    assert optimizer._engine.ranks.transport == "Gloo"
    group = optimizer._engine.group
    works, buckets = group._overlap._flight._works, len(group._overlap._buckets)

    # While a rank is elsewhere, none begins a sum, which would hold its GPU.
    for turn in (RANK != 1, RANK == 1):
        time.sleep(0.05)
        assert not works
        COMM.Barrier()
        if turn:
            shard(model, loops.batch(2).to(DEVICE))
    deadline = time.monotonic() + 20
    while len(works) < buckets - 1 or not all(work.is_completed() for work in works):
        assert time.monotonic() < deadline, "the sums wait for step()"
        time.sleep(0.01)
    with patch.object(group, "_allreduce", wraps=group._allreduce) as over_mpi:
        optimizer.step()
    sizes = {call.args[0]: len(call.args[1]) for call in over_mpi.call_args_list}
    assert sizes["gradients"] == 3 + len(list(model.parameters()))  # Only flags.
    assert "counts" in sizes
    assert_matches(model, alone(steps=STEPS[:3]))


def a_group_opens_no_store_and_leaves_torch_s_own_alone():
    def listeners():
        return {c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"}

    before, environment = listeners(), dict(os.environ)
    with new_flights():
        assert transport_of_a_run() == "Gloo"
        assert [address.ip for address in listeners() - before] == ["127.0.0.1"]  # Gloo's own.
        assert not dist.is_initialized()
        assert os.environ == environment
        store = dist.FileStore(str(Path(FOLDER) / "store"), SIZE)
        dist.init_process_group("gloo", store=store, rank=RANK, world_size=SIZE)
        model, optimizer = build()
        loops.run(model, optimizer, STEPS[:1], shard)
        dist.all_reduce(ones := torch.ones(1))
        assert (ones, dist.get_pg_count()) == (SIZE, 1)
        dist.destroy_process_group()
        assert_matches(loops.run(model, optimizer, STEPS[1:3], shard), alone(steps=STEPS[:3]))


def a_group_is_used_again_once_all_ranks_have_left_it():
    def stepped():
        model, optimizer = build()
        loops.run(model, optimizer, STEPS[:1], shard)
        return optimizer, optimizer._engine.group._overlap._flight._group

    with new_flights():
        kept, first = stepped()
        kept = kept if RANK == 1 else None
        gc.collect()
        second = stepped()
        del kept
        gc.collect()
        assert stepped()[1] is first is not second[1]


def all_ranks_fall_back_together():
    def broken(*_):
        raise RuntimeError("the cause")

    start = _own_group._new_backend
    for fault, seconds, message in [
        (broken, 300, "on rank 1, RuntimeError: the cause"),
        (lambda *_: threading.Event().wait(), 0.2, "no connection after 0.2 s"),
    ]:
        changes = {"_new_backend": fault if RANK == 1 else start, "_START_SECONDS": seconds}
        with new_flights(), patch.multiple(_own_group, **changes), pytest.warns(match=message):
            assert transport_of_a_run() == "MPI (Gloo did not start)"
    with patch.dict(os.environ, KFAC_GRU_TRANSPORT="mpi" if RANK == 1 else "gloo"):
        assert transport_of_a_run() == "MPI (KFAC_GRU_TRANSPORT differs between ranks)"
    for gpu, expected in ((min(RANK, SIZE - 2), "ranks share a GPU"), (RANK, "NCCL did not start")):
        place = _routes._Place("NCCL", ["cuda"], [str(gpu)])  # NCCL refuses the CPU's tensors.
        with (
            patch.dict(os.environ, KFAC_GRU_TRANSPORT="nccl"),
            patch.object(_routes, "_place", return_value=place),
            quietly(),
        ):
            assert transport_of_a_run() == f"MPI ({expected})"


def factors_travel_only_for_roots():
    model, optimizer = build(recipe="natural", inverse_interval=10)
    group, sent = optimizer._engine.group, Counter()
    reduce = group._allreduce
    group._allreduce = lambda why, flat: (sent.update({why: flat.nbytes}), reduce(why, flat))
    loops.run(model, optimizer, STEPS, shard)
    sides = [5, 9, 8, 8, 8, 8, 9, 7, 4]  # The GRU's two A and four G, the head's, the table's G.
    packed = 8 * (sum(n * (n + 1) // 2 for n in sides) + loops.WORDS)
    assert sent["factors"] == 2 * packed


def save_a_checkpoint():
    # Without find_unused_parameters, DDP sums in another order on its first step.
    model, optimizer = build(unused=True, recipe="natural")
    loops.run(model, optimizer, STEPS[:7], shard)
    optimizer.flush()
    weights = getattr(model, "module", model).state_dict()
    state = copy.deepcopy((weights, optimizer.state_dict()))
    if RANK == 0:
        torch.save(state, Path(FOLDER) / "checkpoint.pt")
    assert_same(resumed(state), loops.run(model, optimizer, STEPS[7:], shard), tolerance=0)


def resumed(state):
    model, optimizer = build(unused=True)
    getattr(model, "module", model).load_state_dict(state[0])
    optimizer.load_state_dict(state[1])
    return loops.run(model, optimizer, STEPS[7:], shard)


def resume_another_worlds_checkpoint():
    state = torch.load(Path(FOLDER).parent / "checkpoint.pt", weights_only=True)
    assert_matches(resumed(state), alone(recipe="natural"))


def curvature_from_the_gradient():
    class Placed(Model):
        def __init__(self):
            super().__init__()
            self.places = nn.Parameter(torch.zeros(5, 4))

        def forward(self, words):
            return self.head(self.norm(self.gru(self.embed(words) + self.places)[0]))

    model, optimizer = build(Placed)
    assert_matches(loops.run(model, optimizer, STEPS, shard), alone(kind=Placed))
    assert "places" in optimizer.factors()


def complex_parameters():
    expected = loops.complex_model().to(DEVICE)
    loops.run(expected, KFAC(expected, comm=MPI.COMM_SELF), STEPS[:4])
    for bucket in (10**9, 30):  # One blocking sum, and sums that begin during backward.
        with patch.object(_overlap, "_BUCKET", bucket):
            model = loops.complex_model().to(DEVICE)
            model.gru.poles.data += RANK
            optimizer = KFAC(model, comm=COMM)
            assert_matches(loops.run(model, optimizer, STEPS[:4], shard), expected)
    assert DEVICE != "cpu" or optimizer._engine.group._overlap.misses == 0


def blocks_that_only_some_ranks_find():
    class Own(Model):
        def __init__(self):
            super().__init__()
            self.mix = nn.Parameter(torch.eye(4) + 0.1)

        def forward(self, words, mixed=True):
            x = self.embed(words)
            return self.head(self.norm(self.gru(x @ self.mix if mixed else x)[0]))

    def halves(model, words, own=range(SIZE)):
        shards = words.chunk(SIZE)
        (sum(loss_of(model(shards[i], i == 1), shards[i]) for i in own) / len(own)).backward()

    model, optimizer = build(Own, unused=True)
    loops.run(model, optimizer, STEPS, lambda model, words: halves(model, words, [RANK]))
    assert_matches(model, alone(halves, Own))
    assert "mix" in optimizer.factors()


def a_weight_that_only_one_rank_drops():
    class Own(Model):
        def __init__(self):
            super().__init__()
            self.mix = nn.Parameter(torch.eye(4) + 0.1)

        def forward(self, words):
            mix = nn.functional.dropout(self.mix, 0.5, training=RANK == 1)
            return self.head(self.norm(self.gru(self.embed(words) @ mix)[0]))

    model, optimizer = build(Own)
    loops.run(model, optimizer, STEPS, shard)
    assert_replicas_identical(model.parameters())


def averaged_weights():
    model, optimizer = build()
    loops.run(model, optimizer, STEPS[:6], shard)
    if RANK == 0:  # One rank may look alone.
        optimizer.eval()
        optimizer.train()
    assert_matches(loops.run(model, optimizer, STEPS[6:], shard), alone())
    last = copy.deepcopy(next(model.parameters()))
    optimizer.eval()
    assert not last.equal(next(model.parameters()))
    assert_replicas_identical(model.parameters())


def one_rank_notices_a_change_alone():
    for look, loads in (KFAC.eval, False), (KFAC.state_dict, False), (KFAC.state_dict, True):
        model, optimizer = build()
        loops.run(model, optimizer, STEPS[:6], shard)
        optimizer.flush()
        head, saved = getattr(model, "module", model).head, optimizer.state_dict()
        prune.l1_unstructured(head, "weight", 0.3)
        if RANK == 0:
            look(optimizer)
            optimizer.train()
        if loads:
            optimizer.load_state_dict(saved)
        assert_replicas_identical(model.parameters())
        assert_replicas_identical(loops.run(model, optimizer, STEPS[6:], shard).parameters())


def a_head_for_each_rank():
    for share in (False, True):
        torch.manual_seed(RANK)
        backbone = nn.GRU(3, 4).to(DEVICE)
        torch.manual_seed(0)  # Heads that start alike are told apart by their gradients.
        head = nn.Linear(4, 1 + RANK * share).to(DEVICE)
        groups = [{"params": backbone.parameters()}, {"params": head.parameters()}]
        if BACKEND == "mpi":
            groups[1]["local"] = True
        else:
            backbone = nn.parallel.DistributedDataParallel(backbone)
        options = {"share_preconditioning": share} | ({"comm": COMM} if BACKEND == "mpi" else {})
        optimizer = KFAC(nn.ModuleList([backbone, head]), params=groups, **options)
        torch.manual_seed(RANK)
        for step in range(60):
            y = head(backbone(torch.randn(5, 6, 3, device=DEVICE))[0])
            optimizer.zero_grad()
            (y - (2 * RANK - 1)).square().mean().backward()
            if step == 5 and RANK == 1:
                head.bias.grad.fill_(torch.nan)
            with quietly():
                optimizer.step()
        optimizer.flush()
        assert_replicas_identical(backbone.parameters())
        assert abs(y.mean() - (2 * RANK - 1)) < 0.2


def crash():
    model, optimizer = build()
    loops.run(model, optimizer, STEPS[:2], shard)
    if RANK == 1:
        raise KeyError("the cause")
    loops.run(model, optimizer, STEPS, shard)


def killed():
    model, optimizer = build()
    loops.run(model, optimizer, STEPS[:2], shard)
    if RANK == 1:
        print("killed over", optimizer._engine.ranks.transport, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    loops.run(model, optimizer, STEPS, shard)


gc.freeze()  # Else each collection walks all of torch's objects.
for check in CHECKS:
    if RANK == 0:
        print(check, flush=True)  # If the job hangs, this says where.
    transport, _, name = check.rpartition(":")
    with patch.dict(os.environ, {"KFAC_GRU_TRANSPORT": transport} if transport else {}):
        globals()[name]()
    (Path(FOLDER) / f"{check}.{RANK}").touch()
if "sums_that_begin_during_backward" in CHECKS:  # A program may end MPI while a sum is under way.
    with patch.object(_overlap, "_BUCKET", 30):
        model, optimizer = build()
        loops.run(model, optimizer, range(2), shard)
    if RANK == 0:
        shard(model, loops.batch(0).to(DEVICE))
    MPI.Finalize()
    shard(model, loops.batch(0).to(DEVICE))
if BACKEND == "ddp":
    dist.barrier()
    dist.destroy_process_group()
