"""A real trainer's run is interrupted, goes on in JAX, and is finished by that trainer."""

import contextlib
import copy
import dataclasses
import itertools
import json
import math

import accelerate
import jax.numpy as jnp
import lightning
import optax
import peft
import pytest
import torch
import transformers
from flax import traverse_util
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch.optim.swa_utils import AveragedModel, get_ema_avg_fn
from transformers.optimization import Adafactor, AdafactorSchedule

from jaxgrad import optim, port
from parity_tests.helpers import TRAJECTORY, assert_close, normal
from parity_tests.sampling import pairwise

pytestmark = [pytest.mark.usefixtures("float32"), pytest.mark.filterwarnings("ignore")]
BATCHES, EPOCHS, PERIOD = 7, 4, 3
INPUTS = torch.tensor(normal(0, (BATCHES, 3), "float32"))
OVERFLOWING = 4


class Config(transformers.PretrainedConfig):
    model_type = "one_layer"


class Net(transformers.PreTrainedModel):
    config_class = Config

    def __init__(self, overflows):
        super().__init__(Config())
        torch.manual_seed(0)
        self.proj = torch.nn.Linear(3, 4)
        self.overflows = overflows
        self.post_init()

    def forward(self, labels):
        """The label is the number of the batch."""
        loss = (self.proj(INPUTS[labels]) - 1).square().mean()
        return {
            "loss": loss * math.inf if self.overflows and self.training and labels == OVERFLOWING else loss
        }


@dataclasses.dataclass
class Run:
    """The settings of a run. `log` has the batch and the rate of each forward pass in training."""

    optimizer: str
    overflows: bool
    accumulation: int
    has_average: bool
    adapter: str | None
    has_best: bool

    def __post_init__(self):
        self.steps_per_epoch = math.ceil(BATCHES / self.accumulation)
        self.start, self.stop = self.steps_per_epoch + 1, 2 * self.steps_per_epoch + 2
        self.log = []

    def build(self):
        model, lora = (
            Net(self.overflows),
            peft.LoraConfig(r=2, target_modules=["proj"], init_lora_weights=False),
        )
        if self.adapter == "named":
            model = peft.get_peft_model(model, lora, "mine")
        elif self.adapter == "added":
            model.add_adapter(lora)
        return model, *self.optimizer_for(model)

    def optimizer_for(self, model):
        trained = [p for p in model.parameters() if p.requires_grad]
        if self.optimizer == "adafactor":
            optimizer = Adafactor(trained)
            return optimizer, AdafactorSchedule(optimizer)
        optimizer = torch.optim.AdamW(trained, 0.05, fused=self.optimizer == "fused")
        return optimizer, transformers.get_linear_schedule_with_warmup(optimizer, 2, 40)

    def scaler(self):
        return torch.amp.GradScaler("cpu", 64.0, growth_interval=8) if self.overflows else None

    def note(self, batch, optimizer):
        # Adafactor's rate is only reported, and its weights show whether the real one was right.
        self.log.append((int(batch), 0 if self.optimizer == "adafactor" else optimizer.param_groups[0]["lr"]))

    def batches_of(self, step):
        first = step % self.steps_per_epoch * self.accumulation
        return range(first, min(first + self.accumulation, BATCHES))

    def divisor(self, batches):
        return self.accumulation

    def average_for(self, model):
        return AveragedModel(model, avg_fn=get_ema_avg_fn(0.5)) if self.has_average else None

    def result(self, model, optimizer, scheduler, scaler, average, *counters):
        steps = [int(state["step"]) for state in optimizer.state.values()]
        counts = [*counters, *steps, scheduler.last_epoch, scaler and scaler.state_dict()]
        if average is not None:
            counts.append(int(average.n_averaged))
        return counts, [*model.parameters(), *(average.parameters() if average else ())]

    def in_jax(self, model, optimizer, scheduler, **options):
        scratch = copy.deepcopy(model).train()
        if self.adapter:
            tx, state, params = port.from_torch(optimizer, model.named_parameters(), scheduler, **options)
        else:
            named = {name: jnp.zeros(p.shape) for name, p in model.named_parameters()}
            mapping = port.match(model, traverse_util.unflatten_dict(named, "."))
            tx, state, params = port.resume(mapping, optimizer, scheduler, **options)
        for step in range(self.start, self.stop):
            scratch.zero_grad()
            flat = traverse_util.flatten_dict(params, sep=".")
            scratch.load_state_dict({name: torch.tensor(x.tolist()) for name, x in flat.items()})
            batches = self.batches_of(step)
            for batch in batches:
                (scratch(labels=torch.tensor(batch))["loss"] / self.divisor(batches)).backward()
            scale = optim.loss_scale(state) if self.overflows else 1
            trained = (pair for pair in scratch.named_parameters() if pair[1].requires_grad)
            grads = {name: p.grad.numpy() * scale for name, p in trained}
            updates, state = tx.update(
                grads if self.adapter else traverse_util.unflatten_dict(grads, "."), state, params
            )
            params = optax.apply_updates(params, updates)
        around = {name: options[name] for name in ("scaler", "average") if name in options}
        if self.adapter:
            port.to_torch(state, params, optimizer, model.named_parameters(), scheduler, **around)
        else:
            port.hand_back(mapping, state, optimizer, scheduler, model=params, **around)

    def through_jax(self, source, target):
        objects, saved = self.build_for_loading(), port.read_checkpoint(source)
        around = {"scaler": self.scaler(), "average": self.average_for(objects[0])}
        around = {name: thing for name, thing in around.items() if thing is not None}
        if self.overflows:
            with pytest.raises(port.CheckpointError, match="the scaler is disabled"):
                saved.load_into(*objects, scaler=torch.amp.GradScaler(enabled=False))
        self.load(saved, source, objects, around)
        self.in_jax(*objects, **around, **{"average_every": PERIOD} if self.has_average else {})
        if self.has_best:
            with pytest.raises(port.CheckpointError, match="best checkpoint"):
                self.write(source, saved, objects, around)
        self.write(target, saved, objects, around)

    def build_for_loading(self):
        """Only the checkpoint says that the optimizer is fused."""
        return dataclasses.replace(self, optimizer=self.optimizer.replace("fused", "plain")).build()

    def load(self, saved, source, objects, around):
        saved.load_into(*objects, **around)

    def write(self, target, saved, objects, around):
        port.write_checkpoint(target, *objects, like=saved, **around)


class WithTrainer(Run):
    def divisor(self, batches):
        return len(batches)

    def checkpoint(self, folder, step):
        return folder / f"checkpoint-{step}"

    def train(self, folder, resume=None):
        run, (model, optimizer, scheduler) = self, self.build()

        class Trainer(transformers.Trainer):
            def training_step(self, model, inputs, *args):
                run.note(inputs["labels"], optimizer)
                return super().training_step(model, inputs, *args)

            def _load_from_checkpoint(self, checkpoint, *args):
                if run.adapter != "added":
                    return super()._load_from_checkpoint(checkpoint, *args)
                # The Trainer cannot load even its own checkpoint of such a model.
                peft.set_peft_model_state_dict(model, peft.load_peft_weights(checkpoint))

        best = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "score"}
        arguments = transformers.TrainingArguments(
            str(folder),
            num_train_epochs=EPOCHS,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=self.accumulation,
            train_sampling_strategy="sequential",
            max_grad_norm=0.1 if self.accumulation > 1 else 0,
            save_steps=1,
            use_cpu=True,
            disable_tqdm=True,
            remove_unused_columns=False,
            **best if self.has_best else {},
        )
        data = [{"labels": i} for i in range(BATCHES)]
        trainer = Trainer(
            model, arguments, train_dataset=data, eval_dataset=data, optimizers=(optimizer, scheduler)
        )
        trainer.evaluate = lambda **_: {"eval_score": -abs(trainer.state.global_step - self.start)}
        trainer.accelerator.scaler = scaler = self.scaler()
        trainer.train(resume and str(resume))
        counters = trainer.state.global_step, trainer.state.epoch, trainer.state.best_global_step
        return self.result(model, optimizer, scheduler, scaler, None, *counters)

    def counters_in(self, path):
        state = json.loads((path / "trainer_state.json").read_text())
        return state["global_step"], round(state["epoch"], 9)


class WithAccelerate(Run):
    """The loop keeps its own position, as accelerate's examples do, in the folder's name."""

    def checkpoint(self, folder, step):
        return folder / f"step-{step}"

    def train(self, folder, resume=None):
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=self.accumulation)
        accelerator.scaler = scaler = self.scaler()
        model, *others = self.build()
        average = self.average_for(model)
        model, optimizer, scheduler, loader = accelerator.prepare(
            model, *others, torch.utils.data.DataLoader(range(BATCHES))
        )
        if average is not None:
            accelerator.register_for_checkpointing(average)
        step = 0
        if resume:
            accelerator.load_state(resume)
            step = self.stop
        while step < EPOCHS * self.steps_per_epoch:
            for batch in accelerator.skip_first_batches(loader, self.batches_of(step)[0]):
                with accelerator.accumulate(model):
                    self.note(batch, optimizer)
                    accelerator.backward(model(labels=batch)["loss"])
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
                if accelerator.sync_gradients:
                    step += 1
                    if average is not None and step % PERIOD == 0:
                        average.update_parameters(model)
                    accelerator.save_state(self.checkpoint(folder, step))
        return self.result(model, optimizer, scheduler.scheduler, scaler, average)

    def load(self, saved, source, objects, around):
        saved.load_into(*objects, scaler=around.get("scaler"))
        if self.has_average:
            around["average"].load_state_dict(torch.load(source / "custom_checkpoint_0.pkl"))

    def in_jax(self, *objects, **options):
        # A scheduler that waits in skipped steps has not counted all of the loop's.
        phase = {"steps_since_average": self.start % PERIOD} if self.has_average else {}
        super().in_jax(*objects, **options, **phase)

    def write(self, target, saved, objects, around):
        options = {"like": saved, "scaler": around.get("scaler")}
        if self.has_average:
            with pytest.raises(port.CheckpointError, match=r"leave_out=\['custom_checkpoint_0.pkl'\]"):
                port.write_checkpoint(target, *objects, **options)
            port.write_checkpoint(target, *objects, **options, leave_out=["custom_checkpoint_0.pkl"])
            torch.save(around["average"].state_dict(), target / "custom_checkpoint_0.pkl")
        else:
            port.write_checkpoint(target, *objects, **options)

    def counters_in(self, path):
        return torch.load(path / "scheduler.bin")["last_epoch"]


class OnlyScaling(MixedPrecision):
    def forward_context(self):
        return contextlib.nullcontext()


class Lit(lightning.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, labels):
        return self.net(labels)


class WithLightning(Run):
    def checkpoint(self, folder, step):
        return folder / f"step={step}.ckpt"

    def build_for_loading(self):
        model, *others = super().build_for_loading()
        return Lit(model), *others

    def train(self, folder, resume=None):
        run = self

        class Trained(Lit):
            def training_step(self, _, i):
                # Lightning starts the loader afresh in a resumed epoch, and only its index goes on.
                run.note(i, self.trainer.optimizers[0])
                self.log("score", float(abs(self.global_step + 1 - run.start)))
                return self(torch.tensor(i))["loss"]

            def configure_optimizers(self):
                optimizer, scheduler = run.optimizer_for(self)
                return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

        model, scaler = Trained(Net(self.overflows)), self.scaler()
        averaging = EMAWeightAveraging(decay=0.5, update_every_n_steps=PERIOD)
        each_step = {
            "save_top_k": -1,
            "every_n_train_steps": 1,
            "monitor": "score" if self.has_best else None,
        }
        trainer = lightning.Trainer(
            max_epochs=EPOCHS,
            accumulate_grad_batches=self.accumulation,
            callbacks=[*[averaging] * self.has_average, ModelCheckpoint(folder, "{step}", **each_step)],
            plugins=scaler and OnlyScaling("16-mixed", "cpu", scaler),
            **dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False),
            accelerator="cpu",
        )
        trainer.fit(model, torch.utils.data.DataLoader(range(BATCHES)), ckpt_path=resume, weights_only=False)
        scheduler, average = trainer.lr_scheduler_configs[0].scheduler, averaging._average_model
        counters = trainer.global_step, trainer.current_epoch, trainer.fit_loop.total_batch_idx
        return self.result(model, trainer.optimizers[0], scheduler, scaler, average, *counters)

    def counters_in(self, path):
        content = torch.load(path, weights_only=False)
        latest = [state.get("latest_update_step") for state in content["callbacks"].values()]
        batches = content["loops"]["fit_loop"]["epoch_loop.batch_progress"]
        return content["global_step"], content["epoch"], batches, latest


def rows():
    options = {
        "kind": (WithTrainer, WithAccelerate, WithLightning),
        "optimizer": ("plain", "fused", "adafactor"),
        "overflows": (False, True),
        "accumulation": (1, 3),
        "has_average": (False, True),
        "adapter": (None, "named", "added"),
        "has_best": (False, True),
    }
    lacks = {
        WithTrainer: ["has_average"],
        WithAccelerate: ["adapter", "has_best"],
        WithLightning: ["adapter"],
    }
    every = (dict(zip(options, values, strict=True)) for values in itertools.product(*options.values()))
    for row in pairwise([row for row in every if not any(row[name] for name in lacks[row["kind"]])]):
        yield pytest.param(*row.values(), id="-".join(getattr(x, "__name__", str(x)) for x in row.values()))


@pytest.mark.sampled(5)
@pytest.mark.parametrize(
    ("kind", "optimizer", "overflows", "accumulation", "has_average", "adapter", "has_best"), list(rows())
)
def test_the_trainer_finishes_as_if_it_had_not_stopped(
    kind, optimizer, overflows, accumulation, has_average, adapter, has_best, tmp_path
):
    whole, rest = (kind(optimizer, overflows, accumulation, has_average, adapter, has_best) for _ in range(2))
    expected_counters, expected_weights = whole.train(tmp_path / "whole")
    (tmp_path / "rest").mkdir()
    handed_back = rest.checkpoint(tmp_path / "rest", rest.stop)
    rest.through_jax(whole.checkpoint(tmp_path / "whole", whole.start), handed_back)
    assert rest.counters_in(handed_back) == whole.counters_in(
        whole.checkpoint(tmp_path / "whole", whole.stop)
    )

    counters, weights = rest.train(tmp_path / "rest", handed_back)
    assert rest.log == whole.log[sum(len(whole.batches_of(step)) for step in range(whole.stop)) :]
    assert counters == expected_counters
    assert_close(weights, expected_weights, TRAJECTORY["float32"])
