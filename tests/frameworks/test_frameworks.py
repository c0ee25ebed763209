"""The real packages, which ``make frameworks`` installs."""

import sys

import pytest
import torch

from kfac_gru import KFAC

from .. import loops
from ..distributed.launch import launch
from .jobs import JOBS

pytestmark = pytest.mark.frameworks


@pytest.mark.parametrize("name", JOBS)
def test_it_trains_with_blocks_and_resumes_in_a_new_process(name, tmp_path):
    for phase in ("start", "resume"):
        status, output = launch(
            [sys.executable], "-m", "tests.frameworks.jobs", name, tmp_path, phase
        )
        assert status == 0, output
    whole, resumed = (torch.load(tmp_path / f"{stage}.weights") for stage in ("whole", "resume"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore")
def test_lightning_logs_the_diagnostics_to_tensorboard(tmp_path):
    from lightning.pytorch.loggers import TensorBoardLogger
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    model, logger = loops.new_model(), TensorBoardLogger(tmp_path)
    loops.run(model, optimizer := KFAC(model), range(2))
    logger.log_metrics(numbers := optimizer.diagnostics(), 2)
    logger.finalize("success")
    events = EventAccumulator(logger.log_dir).Reload()
    assert {name: events.Scalars(name)[0].value for name in numbers} == pytest.approx(numbers)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("mode", ["hooks", "functorch", "ew", "ghost"])
def test_opacus_is_refused_before_any_weight_moves(mode):
    from opacus import PrivacyEngine

    model = torch.nn.Sequential(torch.nn.Linear(3, 2))
    before, data = model[0].weight.clone(), torch.utils.data.DataLoader(torch.randn(8, 3), 4)
    private, optimizer, *rest = PrivacyEngine().make_private(
        module=model,
        optimizer=KFAC(model.parameters()),
        data_loader=data,
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        poisson_sampling=False,
        grad_sample_mode=mode,
    )
    criterion = rest[0] if mode == "ghost" else torch.nn.CrossEntropyLoss()
    criterion(private(torch.randn(4, 3)), torch.tensor([0, 1, 0, 1])).backward()
    with pytest.raises(RuntimeError, match="void the privacy guarantee"):
        optimizer.step()
    assert torch.equal(model[0].weight, before)
