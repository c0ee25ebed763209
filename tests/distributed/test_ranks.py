"""Real processes under mpiexec and torchrun. One launch runs all of a world's checks."""

import shutil

import pytest
import torch

from .launch import launch, mpiexec, torchrun

LAUNCHERS = {"mpi": mpiexec, "ddp": torchrun}
SHARED = [
    "every_recipe_and_placement",
    "sampled_float32",
    "a_layer_that_one_rank_uses",
    "a_head_on_one_rank_only",
    "nan_on_one_rank",
    "overflow_on_one_rank",
    "accumulation",
    "curvature_from_sampled_labels",
    "different_settings",
    "factors_travel_only_for_roots",
    "uneven_numbers_of_batches",
    "replicas_that_part",
    "gradients_averaged_by_hand",
    "low_rank_roots_are_shared",
    "curvature_from_the_gradient",
    "blocks_that_only_some_ranks_find",
    "a_weight_that_only_one_rank_drops",
    "averaged_weights",
    "one_rank_notices_a_change_alone",
    "a_head_for_each_rank",
    "diagnostics_on_one_rank",
    "the_transport_fits_the_devices",
]
DDP_ONLY = [
    "an_ordinary_step_never_waits",
    "a_rank_looks_for_deserters_once_its_device_is_done",
    "wrapped_after_construction",
    "pickled_under_ddp",
    "sharding_is_refused",
]
#: Enough to show that nothing depends on there being two ranks.
ANY_SIZE = ["sampled_float32", "a_layer_that_one_rank_uses", "uneven_numbers_of_batches"]
MPI_ONLY = [
    "uneven_and_empty_shards",
    "different_models",
    "different_steps",
    "buffers_are_broadcast",
    "mpi_s_own_word_on_cuda_is_not_taken",
    "mirrors_and_chunks",
    "complex_parameters",
    "sums_that_begin_during_backward",
    "a_sum_may_reach_a_rank_that_has_dropped_its_optimizer",
    "batch_norm_is_as_under_ddp",
]
#: Under MPI, with Gloo in NCCL's place: at any size, and at two ranks.
OWN_GROUP = [
    "gloo:gradients_bypass_mpi_and_leave_during_backward",
    "gloo:uneven_and_empty_shards",
    *(f"gloo:{check}" for check in ANY_SIZE),
]
OWN_GROUP_OF_TWO = [
    "gloo:sums_that_begin_during_backward",
    "gloo:nan_on_one_rank",
    "gloo:different_steps",
    "gloo:a_group_opens_no_store_and_leaves_torch_s_own_alone",
    "gloo:a_group_is_used_again_once_all_ranks_have_left_it",
]


def run_checks(backend, size, device, folder, checks):
    folder.mkdir()
    arguments = ["-m", "tests.distributed.ranks", backend, device, folder, *checks]
    status, output = launch(LAUNCHERS[backend](size), *arguments)
    done = {file.name for file in folder.iterdir()}
    missing = [check for check in checks for rank in range(size) if f"{check}.{rank}" not in done]
    return status, missing, output


@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def test_a_rank_for_each_device(backend):
    ranks = min(2, torch.cuda.device_count()) if backend == "nccl" else 1
    status, output = launch(torchrun(ranks), "-m", "tests.distributed.nccl", backend)
    assert status == 0, output
    assert "collectives: checks counts directions factors roots" in output


@pytest.mark.mpi
@pytest.mark.gpu
def test_a_group_of_our_own_on_gpus(tmp_path):
    checks = ["a_group_of_one_rank", OWN_GROUP[0], OWN_GROUP_OF_TWO[0]]  # Gloo shares a GPU.
    status, missing, output = run_checks("mpi", 2, "cuda", tmp_path / "run", checks)
    assert (status, missing) == (0, []), output


@pytest.mark.parametrize(
    ("backend", "sizes", "device"),
    [
        pytest.param("mpi", (3, 2), "cpu", marks=pytest.mark.mpi, id="mpi"),
        pytest.param("ddp", (2,), "cpu", id="ddp"),
        pytest.param("mpi", (2,), "cuda", marks=[pytest.mark.mpi, pytest.mark.gpu], id="mpi-gpu"),
        pytest.param("ddp", (2,), "cuda", marks=pytest.mark.gpu, id="ddp-gpu"),
    ],
)
def test_worlds_in_turn_each_resuming_the_last(backend, sizes, device, tmp_path):
    for size in sizes:
        checks = [*SHARED, *(MPI_ONLY if backend == "mpi" else DDP_ONLY), "every_layer_kind"]
        checks = [*(checks if size == 2 else ANY_SIZE), "save_a_checkpoint"]
        if (backend, device) == ("mpi", "cpu"):
            own = OWN_GROUP_OF_TWO if size == 2 else ["gloo:all_ranks_fall_back_together"]
            checks += [*OWN_GROUP, *own, "gloo:a_group_of_one_rank"]
        checks += ["resume_another_worlds_checkpoint"] * (size != sizes[0])
        status, missing, output = run_checks(backend, size, device, tmp_path / str(size), checks)
        assert (status, missing) == (0, []), output
        shutil.copy(tmp_path / str(size) / "checkpoint.pt", tmp_path)


@pytest.mark.parametrize(
    ("backend", "check", "cause"),
    [
        pytest.param("mpi", "gloo:crash", "KeyError: 'the cause'", marks=pytest.mark.mpi),
        pytest.param("mpi", "gloo:killed", "killed over Gloo", marks=pytest.mark.mpi),
        ("ddp", "crash", "KeyError: 'the cause'"),
    ],
)
def test_a_rank_that_fails_ends_the_job(backend, check, cause, tmp_path):
    status, _, output = run_checks(backend, 2, "cpu", tmp_path / "run", [check])
    assert status != 0
    assert cause in output
