"""Checkpoints that transformers, peft, accelerate, Lightning and timm write here, there and back."""

import argparse
import itertools
import json
import pathlib

import accelerate
import lightning
import numpy as np
import omegaconf
import peft
import pytest
import timm.scheduler
import timm.utils
import torch
import transformers
from flax import nnx

import jaxgrad
from jaxgrad import parity, port
from parity_tests.helpers import assert_close, assert_equal, normal
from parity_tests.optim.cases import run
from parity_tests.port.test_kills import after_each_kill

pytestmark = [pytest.mark.usefixtures("float32"), pytest.mark.filterwarnings("ignore")]
TOKENS = [
    {"input_ids": row, "labels": row} for row in np.random.default_rng(0).integers(0, 50, (16, 5)).tolist()
]


def llama(seed=0):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=50, tie_word_embeddings=True, **sizes)
    )


def lora():
    return peft.get_peft_model(
        llama(), peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["norm"])
    )


def trainer(model, folder):
    options = {
        "max_steps": 9,
        "save_steps": 3,
        "warmup_steps": 2,
        "per_device_train_batch_size": 4,
        "use_cpu": True,
    }
    arguments = transformers.TrainingArguments(str(folder), learning_rate=1e-2, disable_tqdm=True, **options)
    return transformers.Trainer(model, arguments, train_dataset=TOKENS)


@pytest.mark.parametrize("make", [llama, lora])
def test_a_trainers_folder_is_written_back_as_the_trainer_would_have_written_it(make, tmp_path):
    whole = trainer(make(), tmp_path)
    whole.train()
    early, late = (port.read_checkpoint(tmp_path / f"checkpoint-{step}") for step in (3, 6))
    assert early.foreign["training_args"].endswith("TrainingArguments")
    fresh = trainer(make(), tmp_path / "fresh")
    fresh.create_optimizer_and_scheduler(9)
    late.load_into(fresh.model, fresh.optimizer, fresh.lr_scheduler)
    port.write_checkpoint(tmp_path / "back", fresh.model, fresh.optimizer, fresh.lr_scheduler, like=early)
    assert {p.name for p in (tmp_path / "back").iterdir()} == {
        p.name for p in (tmp_path / "checkpoint-6").iterdir()
    }
    state = json.loads((tmp_path / "back" / "trainer_state.json").read_text())
    assert (state["global_step"], state["epoch"]) == (6, 1.5)
    assert torch.load(tmp_path / "back" / "training_args.bin", weights_only=False).max_steps == 9
    rest = trainer(make(), tmp_path / "rest")
    rest.train(resume_from_checkpoint=str(tmp_path / "back"))
    assert_equal(rest.model.state_dict(), whole.model.state_dict())
    with pytest.raises(port.CheckpointError, match="name one of back, checkpoint-3"):
        port.read_checkpoint(tmp_path)


def test_shards_and_their_index(tmp_path):
    llama().save_pretrained(tmp_path / "a", max_shard_size="8KB")
    for source in (tmp_path / "a", tmp_path / "a" / "model.safetensors.index.json"):
        saved, model = port.read_checkpoint(source), llama(1)
        saved.load_into(model)
        assert_equal(model.state_dict(), llama().state_dict())
        port.write_checkpoint(tmp_path / "b", llama(2), like=saved)
        assert_equal(type(model).from_pretrained(tmp_path / "b").state_dict(), llama(2).state_dict())


def test_from_pretrained_gets_one_save_or_an_error_after_a_kill_at_any_point(tmp_path):
    llama(0).save_pretrained(tmp_path / "run", max_shard_size="8KB")
    # A loader would fall back on these if the index were merely gone.
    torch.save(llama(2).state_dict(), tmp_path / "run" / "pytorch_model.bin")
    saved, new, outcomes = port.read_checkpoint(tmp_path / "run"), llama(1), []
    saves = [torch.nn.utils.parameters_to_vector(llama(seed).parameters()) for seed in range(2)]
    for folder in after_each_kill(
        tmp_path / "run", lambda path: port.write_checkpoint(path, new, like=saved)
    ):
        try:
            loaded = torch.nn.utils.parameters_to_vector(type(new).from_pretrained(folder).parameters())
            outcomes.append([loaded.equal(save) for save in saves].index(True))
        except json.JSONDecodeError:
            outcomes.append("error")
    assert [outcome for outcome, _ in itertools.groupby(outcomes)] == [0, "error", 1]


def test_names_get_the_base_models_prefix_as_in_from_pretrained(tmp_path):
    llama().model.save_pretrained(tmp_path)
    port.read_checkpoint(tmp_path).load_into(model := llama(1))
    assert_equal(model.state_dict(), llama().state_dict())


def test_lightning_is_asked_for_an_accumulation_that_its_checkpoint_does_not_show(tmp_path):
    fit(tmp_path, model := Forecaster(), [each_step(tmp_path)], max_epochs=2, accumulate_grad_batches=3)
    (optimizer,), (scheduler,) = model.configure_optimizers()
    objects = tmp_path / "back.ckpt", model, optimizer, scheduler
    for start, asked in {1: "steps_per_epoch=", 2: "batches_per_step="}.items():
        with pytest.raises(ValueError, match=asked):
            port.write_checkpoint(
                *objects, like=port.read_checkpoint(tmp_path / f"step={start}.ckpt"), steps=3 - start
            )
    for start, told in {1: {"batches_per_epoch": 4}, 2: {"batches_per_step": 3}}.items():
        port.write_checkpoint(
            *objects, like=port.read_checkpoint(tmp_path / f"step={start}.ckpt"), steps=3 - start, **told
        )
        ours, theirs = (
            torch.load(tmp_path / name, weights_only=False) for name in ("back.ckpt", "step=3.ckpt")
        )
        assert (
            ours["loops"]["fit_loop"]["epoch_loop.batch_progress"]
            == theirs["loops"]["fit_loop"]["epoch_loop.batch_progress"]
        )


def test_an_adapter_needs_a_peft_model(tmp_path):
    lora().save_pretrained(tmp_path)
    with pytest.raises(port.CheckpointError, match="get_peft_model"):
        port.read_checkpoint(tmp_path).load_into(llama())


def rates_continue(optimizer, scheduler, in_loop, taken=5, **options):
    (p,) = optimizer.param_groups[0]["params"]
    for step in range(1, 41):
        p.grad = torch.ones_like(p)
        optimizer.step()
        in_loop(scheduler, step)
        if step == taken:
            tx, state, params = port.from_torch(optimizer, {"p": p}, scheduler, **options)
    assert_close(run(tx, params, {"p": np.ones((40 - taken, 1), "f")}, state)[0]["p"], p, 1e-5)


def adam():
    return torch.optim.Adam([torch.nn.Parameter(torch.zeros(1))], 0.1)


SPECIFIC = {"cosine_with_min_lr": {"min_lr": 0.01}, "warmup_stable_decay": {"num_decay_steps": 10}}


@pytest.mark.parametrize(
    "name",
    [
        "linear",
        "cosine",
        "cosine_with_restarts",
        "polynomial",
        "constant",
        "constant_with_warmup",
        "inverse_sqrt",
        *SPECIFIC,
    ],
)
def test_transformers_schedules_need_no_total_steps(name):
    scheduler = transformers.get_scheduler(name, optimizer := adam(), 8, 30, SPECIFIC.get(name))
    rates_continue(optimizer, scheduler, lambda scheduler, _: scheduler.step())


@pytest.mark.parametrize("in_epochs", [False, True])
def test_timms_scheduler(in_epochs):
    def step(scheduler, step):
        scheduler.step_update(step)
        if step % 4 == 0:
            scheduler.step(step // 4)

    scheduler = timm.scheduler.CosineLRScheduler(optimizer := adam(), 30, warmup_t=3, t_in_epochs=in_epochs)
    with pytest.raises(ValueError, match="step_scheduler="):
        port.from_torch(optimizer, {"p": optimizer.param_groups[0]["params"][0]}, scheduler, total_steps=40)
    rates_continue(optimizer, scheduler, step, step_scheduler=step, total_steps=40)


def stepped(model, optimizer, steps=1):
    for _ in range(steps):
        model(torch.ones(2)).sum().backward()
        optimizer.step()


def test_timms_checkpoint(tmp_path):
    model, other = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    optimizer, average = torch.optim.AdamW(model.parameters()), timm.utils.ModelEmaV3(model)
    stepped(model, optimizer, 4)
    saver = timm.utils.CheckpointSaver(
        model, optimizer, argparse.Namespace(model="x"), average, checkpoint_dir=str(tmp_path)
    )
    saver.save_checkpoint(0, 1.0)
    path, restored = tmp_path / "last.pth.tar", torch.optim.AdamW(other.parameters())
    with pytest.raises(port.CheckpointError, match="not to their average"):
        port.read_checkpoint(path, key="state_dict_ema").load_into(other, restored)
    (saved := port.read_checkpoint(path)).load_into(other, restored)
    assert_equal(other.state_dict(), model.state_dict())
    stepped(other, restored, 8)
    port.write_checkpoint(path, other, restored, like=saved, steps_per_epoch=4, average=average)
    assert timm.models.resume_checkpoint(model, str(path), optimizer) == 3
    assert_equal(model.state_dict(), other.state_dict())


def test_accelerates_folder_and_wrappers(tmp_path):
    def build():
        accelerator, model = accelerate.Accelerator(cpu=True), torch.nn.Linear(2, 2)
        optimizer = torch.optim.Adam(model.parameters())
        return accelerator, *accelerator.prepare(
            model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2)
        )

    accelerator, *first = build()
    stepped(*first[:2])
    first[2].step()
    accelerator.save_state(tmp_path / "a")
    _, *second = build()
    (saved := port.read_checkpoint(tmp_path / "a")).load_into(*second)
    mapping = port.match(second[0], net := nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
    optimizer = port.resume(mapping, *second[1:])
    optimizer.update(net, nnx.state(net))
    port.hand_back(mapping, optimizer, *second[1:])
    port.write_checkpoint(tmp_path / "b", *second, like=saved)
    accelerator.load_state(tmp_path / "b")
    assert_equal(first[0].weight.T, net.kernel[...])
    assert first[2].scheduler.last_epoch == 2 and first[1].state[first[0].weight]["step"] == 2


class Forecaster(lightning.LightningModule):
    def __init__(self, folder=pathlib.Path("data"), config=None):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.lstm, self.head = (
            torch.nn.LSTM(3, 6, 2, batch_first=True, bidirectional=True),
            torch.nn.Linear(12, 1),
        )

    def training_step(self, x):
        return (self.head(self.lstm(x)[0]) - x[..., :1]).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.02)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)]


SERIES = normal(0, (4, 2, 5, 3), "float32")


def fit(folder, model, callbacks=(), resume=None, **limits):
    quiet = {
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "accelerator": "cpu",
    }
    fitter = lightning.Trainer(
        default_root_dir=folder, callbacks=list(callbacks), gradient_clip_val=0.5, **quiet, **limits
    )
    fitter.fit(
        model, torch.utils.data.DataLoader(torch.tensor(SERIES), None), ckpt_path=resume, weights_only=False
    )
    return fitter


def each_step(folder):
    return lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=1)


@pytest.mark.parametrize(("start", "stop"), [(4, 12), (6, 8), (4, 10)])
def test_a_lightning_lstm_goes_through_flax_and_back(start, stop, tmp_path):
    config = omegaconf.OmegaConf.create({"sizes": [1, 2], "name": "x"})
    whole = Forecaster(config=config)
    fit(tmp_path, whole, [each_step(tmp_path)], max_epochs=4)

    model = Forecaster()
    (torch_optimizer,), (scheduler,) = model.configure_optimizers()
    (saved := port.read_checkpoint(tmp_path / f"step={start}.ckpt")).load_into(
        model, torch_optimizer, scheduler
    )
    rngs = nnx.Rngs(0)
    net = nnx.Dict(
        lstm=jaxgrad.nn.LSTM(3, 6, 2, batch_first=True, bidirectional=True, rngs=rngs),
        head=nnx.Linear(12, 1, rngs=rngs),
    )
    mapping = port.match(model, net)
    optimizer = port.resume(mapping, torch_optimizer, scheduler, max_norm=0.5, steps_per_epoch=4)
    gradient = nnx.jit(nnx.grad(lambda net, x: ((net.head(net.lstm(x)[0]) - x[..., :1]) ** 2).mean()))
    for step in range(start, stop):
        optimizer.update(net, gradient(net, SERIES[step % 4]))
    port.hand_back(mapping, optimizer, torch_optimizer, scheduler)
    port.write_checkpoint(tmp_path / "back.ckpt", model, torch_optimizer, scheduler, like=saved)
    assert torch.load(tmp_path / "back.ckpt", weights_only=False)["hyper_parameters"] == {
        "folder": pathlib.Path("data"),
        "config": config,
    }

    # In mid-epoch Lightning starts the loader afresh, so the reference is its own resumed run.
    ours, theirs = Forecaster(), whole if stop % 4 == 0 else Forecaster()
    fitter = fit(tmp_path / "a", ours, resume=tmp_path / "back.ckpt", max_epochs=4)
    if theirs is not whole:
        fit(tmp_path / "b", theirs, resume=tmp_path / f"step={stop}.ckpt", max_epochs=4)
    flat = [torch.nn.utils.parameters_to_vector(m.parameters()) for m in (ours, theirs, Forecaster())]
    assert fitter.global_step == 16 and (flat[0] - flat[1]).norm() < 1e-4 * (flat[1] - flat[2]).norm()


def test_lightnings_averaged_weights_are_not_paired_with_the_optimizer(tmp_path):
    fit(tmp_path, Forecaster(), [lightning.pytorch.callbacks.WeightAveraging()], max_epochs=2)
    (path,) = tmp_path.glob("checkpoints/*.ckpt")
    content, model = torch.load(path, weights_only=False), Forecaster()
    port.read_checkpoint(path).load_into(model)
    assert_equal(dict(model.state_dict()), dict(content["state_dict"]))
    port.read_checkpoint(path).load_into(model, model.configure_optimizers()[0][0])
    assert_equal(dict(model.state_dict()), dict(content["current_model_state"]))


@pytest.mark.parametrize("kind", ["LoRALinear", "LoRA"])
def test_a_lora_model_matches_with_no_glue(kind, float32):
    base = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 2))
    config = peft.LoraConfig(
        r=3, lora_alpha=3, target_modules=["0"], modules_to_save=["1"], init_lora_weights=False
    )
    rngs = nnx.Rngs(0)
    if kind == "LoRA":
        first = nnx.LoRA(3, 3, 3, base_module=nnx.Linear(3, 3, rngs=rngs), rngs=rngs)
    else:
        first = nnx.LoRALinear(3, 3, lora_rank=3, rngs=rngs)
    mapping = port.match(
        peft.get_peft_model(base, config), nnx.Sequential(first, nnx.Linear(3, 2, rngs=rngs))
    )
    mapping.copy_weights()
    parity.check_model(mapping, torch.randn(4, 3), modes=("eval",)).assert_ok()
