"""Train under a real framework: python -m tests.frameworks.jobs NAME FOLDER start|resume

``start`` trains half-way and saves, then trains a whole run. ``resume``, in a new process, goes on
from what was saved. Both leave their last weights in the folder.
"""

import sys
from pathlib import Path

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from kfac_gru import KFAC

from .. import loops

QUIET = {"logger": False, "enable_progress_bar": False, "accelerator": "cpu"}


class Words(torch.utils.data.Dataset):
    def __len__(self):
        return 80

    def __getitem__(self, index):
        return {"words": loops.batch(index, 1)[0]}


def unwrapped(optimizer):
    return unwrapped(optimizer.optimizer) if hasattr(optimizer, "optimizer") else optimizer


def sb3(folder, stage):
    from sb3_contrib import RecurrentPPO

    if stage == "resume":
        agent = RecurrentPPO.load(folder / "agent", device="cpu")
    else:
        policy = {"optimizer_class": KFAC, "lstm_hidden_size": 8, "net_arch": []}
        options = {"n_steps": 32, "batch_size": 16, "n_epochs": 2, "seed": 0, "device": "cpu"}
        agent = RecurrentPPO("MlpLstmPolicy", "CartPole-v1", policy_kwargs=policy, **options)
        if stage == "half":
            agent.learn(64).save(folder / "agent")
            return agent.policy, agent.policy.optimizer
        agent.learn(64)
    # An environment is not saved, so both runs go on in a new one.
    from stable_baselines3.common.env_util import make_vec_env

    agent.set_env(make_vec_env("CartPole-v1"))
    agent.set_random_seed(1)
    agent.learn(64)
    return agent.policy, agent.policy.optimizer


def skorch(folder, stage):
    from skorch import NeuralNet

    class Loss(nn.Module):
        def forward(self, logits, words):
            return loops.loss_of(logits, words)

    torch.manual_seed(0)
    net = NeuralNet(loops.Model, Loss, optimizer=KFAC, batch_size=8, train_split=None, verbose=0)
    files = {"f_params": folder / "model.pt", "f_optimizer": folder / "optimizer.pt"}
    net.initialize()
    if stage == "resume":
        net.load_params(**files)
    words = loops.batch(0, 80)
    net.partial_fit(words, words, epochs=4 if stage == "whole" else 2)
    if stage == "half":
        net.save_params(**files)
    return net.module_, net.optimizer_


def transformers(folder, stage):
    sys.modules["kernels"] = (
        None  # It would take this repository's folder for a package of its own.
    )
    from transformers import Trainer, TrainingArguments

    class Model(loops.Model):
        def forward(self, words):
            return {"loss": loops.loss_of(super().forward(words), words)}

    torch.manual_seed(0)
    options = {"max_steps": 20, "save_steps": 10, "weight_decay": 0.1, "use_cpu": True}
    options |= {"eval_strategy": "steps", "eval_steps": 5}  # So it saves the averaged weights.
    arguments = TrainingArguments(folder / stage, report_to=[], disable_tqdm=True, **options)
    trainer = Trainer(
        Model(),
        arguments,
        train_dataset=Words(),
        eval_dataset=Words(),
        optimizer_cls_and_kwargs=(KFAC, {"lr": 0.01}),
    )
    trainer.train(str(folder / "half/checkpoint-10") if stage == "resume" else None)
    assert [group["weight_decay"] for group in trainer.optimizer.param_groups] == [0.1, 0.0]
    assert trainer.optimizer.param_groups[0]["kfac"]["averaged"]
    return trainer.model, unwrapped(trainer.optimizer)


def lightning(folder, stage):
    import lightning
    from lightning.pytorch.callbacks import BackboneFinetuning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.backbone = nn.Sequential(nn.Embedding(7, 4), nn.GRU(4, 8, batch_first=True))
            self.head = nn.Linear(8, 7)

        def on_train_start(self):  # On a resume, the callback leaves its groups frozen.
            for group in self.trainer.optimizers[0].param_groups:
                for parameter in group["params"]:
                    parameter.requires_grad_(True)

        def training_step(self, batch):
            return loops.loss_of(self.head(self.backbone(batch["words"])[0]), batch["words"])

        def configure_optimizers(self):
            return KFAC(p for p in self.parameters() if p.requires_grad)

    # The callback does not save the rate that it has reached, so that is held constant.
    finetuning = BackboneFinetuning(1, lambda_func=lambda _: 1.0, should_align=False)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=2 if stage == "half" else 4, callbacks=finetuning, **quiet
    )
    module, file = Module(), folder / "half.ckpt"
    data = torch.utils.data.DataLoader(Words(), 8)
    trainer.fit(module, data, ckpt_path=file if stage == "resume" else None)
    if stage == "half":
        trainer.save_checkpoint(file)
    return module, trainer.optimizers[0]


def accelerate(folder, stage):
    import torch.distributed.checkpoint as dcp
    from accelerate import Accelerator
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    accelerator, model = Accelerator(cpu=True), loops.new_model(dtype=torch.float32)
    model, optimizer = accelerator.prepare(model, KFAC(model.parameters()))

    def state():
        return dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))

    if stage == "resume":
        dcp.load(saved := state(), checkpoint_id=folder / "dcp")
        set_state_dict(
            model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optim"]
        )
    for step in {"half": range(15), "whole": range(30), "resume": range(15, 30)}[stage]:
        accelerator.backward(loops.loss_of(model(words := loops.batch(step)), words))
        optimizer.step()
        optimizer.zero_grad()
    if stage == "half":
        dcp.save(state(), checkpoint_id=folder / "dcp")
    return model, unwrapped(optimizer)


def neuralforecast(folder, stage):
    import pandas
    from neuralforecast import NeuralForecast, register_optimizer
    from neuralforecast.models import GRU

    register_optimizer(KFAC)
    series = pandas.DataFrame({"unique_id": 1, "ds": range(200), "y": torch.arange(200.0).sin()})
    if stage == "resume":
        forecast = NeuralForecast.load(str(folder / "forecast"))
    else:
        sizes = {"encoder_hidden_size": 8, "decoder_hidden_size": 8, "max_steps": 10}
        model = GRU(4, 12, optimizer=KFAC, learning_rate=0.01, **sizes, **QUIET)
        (forecast := NeuralForecast([model], freq=1)).fit(series)
    if stage == "half":
        forecast.save(str(folder / "forecast"))
    built = []  # It saves the optimizer's class, not its state, and every fit builds a new one.
    with register_optimizer_step_post_hook(lambda optimizer, *_: built.append(optimizer)):
        forecast.fit(series)
    return forecast.models[0], built[-1]


def darts(folder, stage):
    from darts import TimeSeries
    from darts.models import RNNModel
    from darts.utils.serialization import safe_globals

    series, file = TimeSeries.from_values(torch.arange(60.0).sin().numpy()), str(folder / "rnn.pt")
    if stage == "resume":
        with safe_globals([KFAC]):
            model = RNNModel.load(file)
    else:
        ours = {"optimizer_cls": KFAC, "optimizer_kwargs": {"lr": 0.01}}
        sizes = {"hidden_dim": 8, "training_length": 8, "batch_size": 16}
        model = RNNModel(6, "GRU", random_state=0, pl_trainer_kwargs=QUIET, **ours, **sizes)
        model.fit(series, epochs=2)
    if stage == "half":
        model.save(file)
    else:
        model.fit(series, epochs=4, dataloader_kwargs={"shuffle": False})
    return model.model, model.trainer.optimizers[0]


def forecasting(folder, stage):
    import lightning
    import pandas
    from pytorch_forecasting import RecurrentNetwork, TimeSeriesDataSet

    frame = pandas.DataFrame({"series": 0, "time": range(60), "y": torch.arange(60.0).sin()})
    data = TimeSeriesDataSet(
        frame, "time", "y", ["series"], max_encoder_length=8, time_varying_unknown_reals=["y"]
    )
    file = folder / "half.ckpt"
    torch.manual_seed(0)
    if stage == "resume":
        model = RecurrentNetwork.load_from_checkpoint(file)
    else:
        sizes = {"cell_type": "GRU", "hidden_size": 8, "dropout": 0.0}
        model = RecurrentNetwork.from_dataset(data, optimizer=KFAC, learning_rate=0.01, **sizes)
    epochs = 2 if stage == "half" else 4
    trainer = lightning.Trainer(max_epochs=epochs, enable_checkpointing=False, **QUIET)
    batches = data.to_dataloader(batch_size=16, shuffle=False)
    trainer.fit(model, batches, ckpt_path=file if stage == "resume" else None, weights_only=False)
    if stage == "half":
        trainer.save_checkpoint(file)
    return model, trainer.optimizers[0]


_JOBS = sb3, skorch, transformers, lightning, accelerate, neuralforecast, darts, forecasting
JOBS = {job.__name__: job for job in _JOBS}

if __name__ == "__main__":
    name, folder, phase = sys.argv[1:]
    torch.set_num_threads(1)
    for stage in ("half", "whole") if phase == "start" else ("resume",):
        model, optimizer = JOBS[name](Path(folder), stage)
        assert any(".l0.R" in block for block in optimizer.factors()), optimizer.summary()
        torch.save(model.state_dict(), Path(folder) / f"{stage}.weights")
