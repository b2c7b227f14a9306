"""What the checkpoints of the Trainer, accelerate and Lightning say about their loops needs no saying."""

import shutil
from unittest import mock

import accelerate
import jax
import jax.numpy as jnp
import lightning
import numpy as np
import optax
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.optim import lr_scheduler

from jaxgrad import optim, port
from parity_tests.helpers import TRAJECTORY, assert_close

pytestmark = [pytest.mark.usefixtures("float32"), pytest.mark.filterwarnings("ignore")]


class Weight(torch.nn.Module):
    """Its gradient is 10 everywhere."""

    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.zeros(4))

    def forward(self, labels=None):
        return {"loss": 10 * self.w.sum()}


def continued(model, optimizer, scheduler, steps, **options):
    """Return the weight after so many more steps in JAX, which are also handed back."""
    tx, state, params = port.from_torch(optimizer, model.named_parameters(), scheduler, **options)
    update = jax.jit(tx.update)
    for _ in range(steps):
        updates, state = update({name: jnp.full(4, 10.0) for name in params}, state, params)
        params = optax.apply_updates(params, updates)
    port.to_torch(state, params, optimizer, model.named_parameters(), scheduler)
    return next(model.parameters())


def with_a_branching_schedule():
    model = Weight()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
    return model, optimizer, lr_scheduler.LambdaLR(optimizer, lambda t: 1.0 if t < 3 else 0.5)


@pytest.fixture(scope="module")
def trainer_runs(tmp_path_factory):
    """For each `max_grad_norm`, the checkpoint after 2 steps and the weight after 4."""
    runs = {}
    for max_norm in (1.0, 0.0):
        folder = tmp_path_factory.mktemp("run")
        model, *optimizers = with_a_branching_schedule()
        quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": []}
        arguments = transformers.TrainingArguments(
            str(folder), max_steps=4, save_steps=2, max_grad_norm=max_norm, **quiet
        )
        rows = [{"labels": 0}] * 32
        transformers.Trainer(model, arguments, train_dataset=rows, optimizers=tuple(optimizers)).train()
        runs[max_norm] = folder / "checkpoint-2", model.w
    return runs


def loaded(path, run):
    port.read_checkpoint(path).load_into(*run)
    return run


@pytest.mark.parametrize("max_norm", [1.0, 0.0])
def test_the_trainers_clipping_and_length_are_read(max_norm, trainer_runs):
    folder, expected = trainer_runs[max_norm]
    assert_close(continued(*loaded(folder, with_a_branching_schedule()), 2), expected, TRAJECTORY["float32"])


@pytest.mark.parametrize(("max_norm", "gradient"), [(None, 10), (4.0, 2)])
def test_an_explicit_norm_wins(max_norm, gradient, trainer_runs):
    run = loaded(trainer_runs[1.0][0], with_a_branching_schedule())
    # Two clipped gradients of 0.5 have left a weight of -0.125 and a momentum of 0.75.
    expected = np.full(4, -0.125 - 0.1 * (0.375 + gradient))
    assert_close(continued(*run, 1, max_norm=max_norm), expected, 1e-5)


def test_without_the_trainers_arguments_the_norm_is_asked_for(trainer_runs, tmp_path):
    folder, expected = trainer_runs[1.0]
    copy = shutil.copytree(folder, tmp_path / "copy", ignore=shutil.ignore_patterns("training_args.bin"))
    run = loaded(copy, with_a_branching_schedule())
    with pytest.raises(ValueError, match=r"no training_args\.bin.*max_norm="):
        continued(*run, 2)
    assert_close(continued(*run, 2, max_norm=1.0), expected, TRAJECTORY["float32"])


def test_the_norm_is_read_without_the_trainers_state_too(trainer_runs, tmp_path):
    folder, expected = trainer_runs[1.0]
    copy = shutil.copytree(folder, tmp_path / "copy", ignore=shutil.ignore_patterns("trainer_state.json"))
    run = loaded(copy, with_a_branching_schedule())
    assert_close(continued(*run, 2, total_steps=4), expected, TRAJECTORY["float32"])


def with_one_cycle():
    model = Weight()
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    return model, optimizer, lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=7, final_div_factor=2)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("processes", "accumulation", "saved_at"), [(1, 3, 2), (2, 1, 2), (1, 1, 8), (2, 3, 2)]
)
def test_accelerates_one_cycle_goes_on_and_ends_as_it_does_there(processes, accumulation, saved_at, tmp_path):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=accumulation)
    model, optimizer, scheduler = accelerator.prepare(*with_one_cycle())
    for batch in range(10 * accumulation):
        if batch == saved_at * accumulation:
            accelerator.save_state(tmp_path)
        with accelerator.accumulate(model):
            accelerator.backward(model()["loss"])
            optimizer.step()
            with mock.patch.dict(accelerate.state.AcceleratorState._shared_state, num_processes=processes):
                scheduler.step()
            optimizer.zero_grad()
    for process in range(1, processes):
        shutil.copy(tmp_path / "random_states_0.pkl", tmp_path / f"random_states_{process}.pkl")
    run = loaded(tmp_path, with_one_cycle())
    assert_close(continued(*run, 10 - saved_at), model.w, TRAJECTORY["float32"])
    assert run[2].state_dict() == scheduler.state_dict()


@pytest.mark.parametrize("advance_schedule", [None, False, True])
def test_an_explicit_advance_schedule_wins(advance_schedule):
    model = Weight()
    optimizer = torch.optim.Adam(model.parameters(), 1.0, fused=True)
    pair = accelerate.Accelerator(cpu=True).prepare(optimizer, lr_scheduler.ExponentialLR(optimizer, 0.5))
    options = {"scaler": torch.amp.GradScaler("cpu"), "advance_schedule": advance_schedule}
    tx, state, params = port.from_torch(pair[0], model.named_parameters(), pair[1], **options)
    for gradient in (jnp.inf, 1.0):
        _, state = tx.update({"w": jnp.full(4, gradient)}, state, params)
    assert optim.current_lr(state) == (1.0 if advance_schedule is False else 0.5)


class Lit(lightning.LightningModule):
    def __init__(self, interval):
        super().__init__()
        self.net, self.interval = Weight(), interval

    def training_step(self, batch):
        return self.net()["loss"]

    def optimizer_and_scheduler(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.5)
        return optimizer, lr_scheduler.ExponentialLR(optimizer, 0.5)

    def configure_optimizers(self):
        optimizer, scheduler = self.optimizer_and_scheduler()
        return [optimizer], [{"scheduler": scheduler, "interval": self.interval}]


@pytest.mark.parametrize("interval", ["epoch", "step"])
def test_lightnings_counters_show_how_the_scheduler_is_stepped(interval, tmp_path):
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    saving = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1)
    trainer = lightning.Trainer(
        max_epochs=3, accumulate_grad_batches=2, callbacks=[saving], accelerator="cpu", **quiet
    )
    trainer.fit(whole := Lit(interval), torch.utils.data.DataLoader(range(6)))

    def at(step):
        model = Lit(interval)
        return loaded(tmp_path / f"step={step}.ckpt", (model, *model.optimizer_and_scheduler()))

    for step in (3, 4, 6):
        assert_close(continued(*at(step), 9 - step), whole.net.w, TRAJECTORY["float32"])
    if interval == "step":
        return
    with pytest.raises(ValueError, match="pass steps_per_epoch="):  # The first epoch's end is unknown.
        continued(*at(2), 7)
    assert_close(continued(*at(2), 7, steps_per_epoch=3), whole.net.w, TRAJECTORY["float32"])

    model, optimizer, scheduler = at(4)
    model.training_step(None).backward()
    optimizer.step()  # The checkpoint's counts no longer hold.
    with pytest.raises(ValueError, match="pass steps_into_epoch="):
        continued(model, optimizer, scheduler, 4, steps_per_epoch=3)


COSINES = {
    "cosine": {},
    "cosine_with_min_lr": {"min_lr_rate": 0.1, "num_cycles": 2**-0.5},
    "cosine_warmup_with_min_lr": {"min_lr_rate": 0.1},
}


def ported_schedule(name, options):
    model = Weight()
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    scheduler = transformers.get_scheduler(name, optimizer, 3, 20, options)
    tx, state, params = port.from_torch(optimizer, model.named_parameters(), scheduler)
    update = jax.jit(lambda count: tx.update(params, state._replace(count=count), params)[1].lr)
    return lambda count: float(update(jnp.int32(count))), scheduler.lr_lambdas[0]


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", COSINES)
def test_transformers_cosines_go_on_oscillating_after_their_end(name):
    rate, expected = ported_schedule(name, COSINES[name])
    steps = [2, 20, 21, 43, 100, 10**6 + 1]
    np.testing.assert_allclose(list(map(rate, steps)), list(map(expected, steps)), atol=1e-6)
