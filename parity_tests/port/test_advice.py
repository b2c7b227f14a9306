"""Each refusal of `resume` from both sides: it is raised, and its first advice gives torch's steps.

The programs that only look doubtful are here too. They have to run as they are.
"""

import argparse
import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from torch.optim import lr_scheduler

from jaxgrad import optim, port
from parity_tests.helpers import TRAJECTORY, assert_close, normal
from parity_tests.torch_helpers import tensor

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
BEFORE, TOTAL = 6, 12
GRADS = normal(0, (TOTAL, 2, 3))


def nothing(run):
    pass


@dataclasses.dataclass
class Run:
    """A torch loop on one weight. The functions say how it differs from the plainest one."""

    make_optimizer: Callable = lambda params: torch.optim.Adam(params, 0.1)
    make_scheduler: Callable = lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.8)
    step_scheduler: Callable = lambda scheduler, step: scheduler.step()
    before_step: Callable = nothing
    on_resuming: Callable = nothing

    def started(self):
        self.weight = torch.nn.Parameter(torch.ones(2, 3, dtype=torch.float64))
        self.optimizer = self.make_optimizer([self.weight])
        self.scheduler = self.make_scheduler(self.optimizer)
        self.train(0, BEFORE)
        self.on_resuming(self)
        return self

    def train(self, start, stop):
        for step in range(start, stop):
            self.weight.grad = tensor(GRADS[step]).clone()
            self.before_step(self)
            self.optimizer.step()
            if self.scheduler is not None:
                self.step_scheduler(self.scheduler, step + 1)

    def ported(self, **options):
        return port.from_torch(self.optimizer, {"w": self.weight}, **{"scheduler": self.scheduler} | options)

    def assert_continues(self, **options):
        tx, state, params = self.ported(**options)
        for grad in GRADS[BEFORE:]:
            updates, state = tx.update({"w": jnp.asarray(grad)}, state, params)
            params = optax.apply_updates(params, updates)
        self.train(BEFORE, TOTAL)
        assert_close(params["w"], self.weight, TRAJECTORY["float64"])


def sgd(params):
    return torch.optim.SGD(params, 0.1, momentum=0.5)


def every(steps):
    return lambda scheduler, step: step % steps == 0 and scheduler.step()


def plainly(scheduler, step):
    scheduler.step()


def thrice(scheduler, step):
    for _ in range(3):
        scheduler.step()


def branching(optimizer):
    return lr_scheduler.LambdaLR(optimizer, lambda t: 1.0 if t < 8 else 1 / math.sqrt(t))


def set_group(**entries):
    return lambda run: run.optimizer.param_groups[0].update(entries)


# The loop, the options that are refused, the message, and the options that follow its advice.
REFUSED = {
    "scheduler left out": (Run(), {"scheduler": None}, "pass it as scheduler=", {}),
    "once an epoch": (Run(step_scheduler=every(4)), {}, "pass steps_per_epoch=", {"steps_per_epoch": 4}),
    "SGD": (Run(sgd), {}, r"counts no steps.*pass steps_per_epoch=", {"steps_per_epoch": 1}),
    "SGD in an epoch": (
        Run(sgd, step_scheduler=every(4)),
        {"steps_per_epoch": 4},
        "pass steps_into_epoch=",
        {"steps_per_epoch": 4, "steps_into_epoch": 2},
    ),
    "SGD with step_scheduler": (
        Run(sgd),
        {"step_scheduler": plainly, "total_steps": TOTAL},
        "pass steps_taken=",
        {"step_scheduler": plainly, "total_steps": TOTAL, "steps_taken": BEFORE},
    ),
    "strides": (
        Run(step_scheduler=thrice),
        {"scheduler_steps": 4},
        "pass scheduler_steps=",
        {"scheduler_steps": 3},
    ),
    "no formula": (Run(make_scheduler=branching), {}, "Pass total_steps=", {"total_steps": TOTAL}),
    "a table without an end": (
        Run(),
        {"step_scheduler": plainly},
        "needs total_steps=",
        {"step_scheduler": plainly, "total_steps": TOTAL},
    ),
    "a rate set by hand": (
        Run(on_resuming=set_group(lr=0.5)),
        {},
        r"set by hand.*total_steps= and step_scheduler=",
        {"step_scheduler": plainly, "total_steps": TOTAL},
    ),
    "a hook that logs": (
        Run(on_resuming=lambda run: run.optimizer.register_step_post_hook(lambda *_: None)),
        {},
        "pass ignore_hooks=True",
        {"ignore_hooks": True},
    ),
}


@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", REFUSED)
def test_the_advised_options_give_torchs_steps(name):
    run, refused, message, advised = REFUSED[name]
    with pytest.raises(ValueError, match=message):
        run.started().ported(**refused)
    run.assert_continues(**advised)


def test_state_that_nothing_reads_may_be_deleted():
    run = Run(sgd, lambda optimizer: None, on_resuming=set_group(momentum=0)).started()
    with pytest.raises(ValueError, match=r"'momentum_buffer'.*delete it"):
        run.ported()
    del run.optimizer.state[run.weight]["momentum_buffer"]
    run.assert_continues()


def test_a_trained_tensor_has_to_be_a_parameter_in_jax():
    model = torch.nn.ParameterDict({"w": torch.ones(2)})
    sgd = torch.optim.SGD(model.parameters(), 0.5)
    with pytest.raises(ValueError, match="w is not a parameter in JAX: make it one"):
        port.resume(port.match(model, nnx.Dict(w=nnx.BatchStat(jnp.zeros(2)))), sgd)
    net = nnx.Dict(w=nnx.Param(jnp.zeros(2)))
    port.resume(port.match(model, net), sgd).update(net, nnx.state(net))
    assert net.w[...].tolist() == [0.5, 0.5]


def test_a_scheduler_that_is_ahead_is_replaced_by_a_new_one():
    run, new = Run().started(), Run()
    _, state, params = run.ported()
    run.train(BEFORE, TOTAL)
    with pytest.raises(ValueError, match="pass a new one"):
        port.to_torch(state, params, run.optimizer, {"w": run.weight}, run.scheduler)
    new.weight = torch.nn.Parameter(torch.zeros(2, 3, dtype=torch.float64))
    new.optimizer = new.make_optimizer([new.weight])
    new.scheduler = new.make_scheduler(new.optimizer)
    port.to_torch(state, params, new.optimizer, {"w": new.weight}, new.scheduler)
    new.train(BEFORE, TOTAL)
    assert_close(new.weight, run.weight, TRAJECTORY["float64"])


class Tagged(torch.optim.Adam):
    def __init__(self, params):
        super().__init__(params, 0.1)
        self.defaults["depth"] = self.param_groups[0]["depth"] = 3


class Counting(lr_scheduler.ExponentialLR):
    def step(self):
        super().step()
        self.optimizer.param_groups[0]["calls"] = self.last_epoch


HARMLESS = {
    "a number in a group": (Run(on_resuming=set_group(layer_id=3, lr_scale=0.5)), {}),
    "a list in a group": (Run(on_resuming=set_group(names=["w"], is_decayed=True)), {}),
    "a subclass with an option of its own": (Run(Tagged), {}),
    "a scheduler that keeps a note": (Run(make_scheduler=lambda o: Counting(o, 0.8)), {"total_steps": TOTAL}),
    "a norm of 0, which trainers have for no clipping": (Run(), {"max_norm": 0}),
    "a value of 0, which means the same": (Run(), {"clip_value": 0}),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", HARMLESS)
def test_what_is_harmless_is_not_refused(name):
    run, options = HARMLESS[name]
    run.started().assert_continues(**options)


def clipped_by_norm(run):
    torch.nn.utils.clip_grad_norm_(run.weight, 0.3)


def clipped_by_value(run):
    torch.nn.utils.clip_grad_value_(run.weight, 0.3)


def reloaded(run, folder, **others):
    model = torch.nn.ParameterDict({"w": run.weight})
    content = {"state_dict": model.state_dict(), "optimizer": run.optimizer.state_dict()}
    torch.save(content | others, folder / "run.pt")
    port.read_checkpoint(folder / "run.pt").load_into(model, run.optimizer)
    return run


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("mode", "clip", "options"),
    [
        ("norm", clipped_by_norm, {}),
        ("value", clipped_by_value, {}),
        ("norm", nothing, {"max_norm": None}),
        ("agc", clipped_by_norm, {"max_norm": 0.3}),
    ],
)
def test_the_clipping_in_timms_arguments_is_the_default(mode, clip, options, tmp_path):
    arguments = argparse.Namespace(clip_grad=0.3, clip_mode=mode)
    run = reloaded(Run(before_step=clip).started(), tmp_path, arch="net", args=arguments)
    if mode == "agc":
        with pytest.raises(ValueError, match=r"clip_mode='agc'.*max_norm="):
            run.ported()
    run.assert_continues(**options)


def rate_at(tx, state, params, count):
    state = state._replace(count=jnp.int32(count))
    return float(optim.current_lr(jax.jit(tx.update)(params, state, params)[1]))


@pytest.mark.parametrize("options", [{}, {"step_scheduler": plainly}])
def test_a_run_that_is_longer_than_its_table_still_has_torchs_rates(options):
    Run(make_scheduler=branching).started().assert_continues(total_steps=BEFORE + 1, **options)
    ported = Run(make_scheduler=branching).started().ported(total_steps=BEFORE + 1, **options)
    np.testing.assert_allclose([rate_at(*ported, 400), rate_at(*ported, 100)], [0.005, 0.01], rtol=1e-6)


@pytest.mark.parametrize(
    ("factor", "options"),
    [(lambda t: (1 - t / 12.5) ** 0.5, {}), (lambda t: ([0.2] * 13)[t], {"total_steps": TOTAL})],
)
def test_a_step_for_which_torch_has_no_rate_stops_the_run(factor, options):
    ported = Run(make_scheduler=lambda o: lr_scheduler.LambdaLR(o, factor)).started().ported(**options)
    np.testing.assert_allclose(rate_at(*ported, TOTAL), 0.02, rtol=1e-6)
    with pytest.raises(Exception, match="total_steps=12"):
        rate_at(*ported, TOTAL + 1)


def test_a_function_with_an_end_may_be_followed_by_another_scheduler():
    def make(optimizer):
        root = lr_scheduler.LambdaLR(optimizer, lambda t: (1 - t / 4.5) ** 0.5)
        return lr_scheduler.SequentialLR(optimizer, [root, lr_scheduler.ExponentialLR(optimizer, 0.8)], [4])

    Run(make_scheduler=make).started().assert_continues()
