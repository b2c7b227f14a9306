"""What a torch scheduler will do, found by stepping a copy of it."""

import threading
from typing import NamedTuple

import numpy as np

from jaxgrad import schedules
from jaxgrad._bridge.loops import Group, Loop, Scheduler, detached_copy, quiet_schedulers
from jaxgrad.schedules import Schedule

# OneCycleLR raises after its end. So may a lambda, or its rate becomes a complex number.
PAST_THE_END = (ValueError, IndexError, ArithmeticError, TypeError)


class Setting(NamedTuple):
    """What a scheduler has set in one group. The momentum is 0 if the optimizer has none."""

    rate: float
    momentum: float


def _setting(group: Group) -> Setting:
    momentum = group["betas"][0] if "betas" in group else group.get("momentum", 0)
    return Setting(float(group["lr"]), float(momentum))


def _other_options(group: Group, defaults: Group) -> Group:
    """Return the optimizer's options that no schedule is made for."""
    options: Group = {"betas": tuple(group.get("betas", ()))[1:]}
    for key in defaults.keys() - {"lr", "momentum"}:
        if isinstance(group.get(key), int | float):
            options[key] = group[key]
    return options


class Simulation:
    """The settings of each group from step `start` on. The copy is stepped as far as is asked for."""

    def __init__(self, scheduler: Scheduler, loop: Loop, start: int) -> None:
        self.start = start
        self.loop = loop
        self._scheduler = detached_copy(scheduler)
        self._groups = self._scheduler.optimizer.param_groups
        self._options = self._present_options()
        self._settings = [[_setting(group) for group in self._groups]]
        self._end: Exception | None = None
        # A compiled step calls back for the rates after its table, from a thread for each device.
        self._lock = threading.Lock()

    def _present_options(self) -> list[Group]:
        return [_other_options(group, self._scheduler.optimizer.defaults) for group in self._groups]

    def _check_changes_nothing_else(self) -> None:
        for before, now in zip(self._options, self._present_options(), strict=True):
            for key, value in before.items():
                if now.get(key) != value:
                    raise NotImplementedError(
                        f"the scheduler also changes {key!r}, and only the rate and momentum are carried"
                    )

    def _go_on_to(self, stop: int) -> None:
        reached = self.start + len(self._settings) - 1
        if stop <= reached or self._end is not None:
            return
        try:
            with quiet_schedulers():
                for _ in self.loop.advance(self._scheduler, reached, stop):
                    self._settings.append([_setting(group) for group in self._groups])
        except PAST_THE_END as error:
            self._end = error
        self._check_changes_nothing_else()

    def at(self, step: int, group: int) -> Setting:
        """Return a group's setting at a step, or raise what the scheduler raises on its way there."""
        index = max(step - self.start, 0)
        with self._lock:
            self._go_on_to(step)
            if self._end is not None and index >= len(self._settings):
                raise self._end
            return self._settings[index][group]

    def until(self, stop: int, group: int) -> tuple[np.ndarray, np.ndarray]:
        """Return a group's rates and momenta up to step `stop`, or as far as the scheduler goes."""
        self._go_on_to(stop)
        settings = [groups[group] for groups in self._settings[: stop - self.start + 1]]
        rates, momenta = np.array(settings).T
        return rates, momenta

    def tabulated(self, total_steps: int, group: int) -> Schedule:
        """Return a group's schedule as a table. After `total_steps` it asks this simulation in each step."""
        first = self.at(self.start, group)
        _, momenta = self.until(total_steps, group)
        cycles_momentum = bool(np.ptp(momenta))

        def rate(step: int) -> float:
            setting = self.at(step, group)
            if not cycles_momentum and setting.momentum != first.momentum:
                raise ValueError("the scheduler begins to change the momentum: pass a larger total_steps=")
            return setting.rate

        def momentum(step: int) -> float:
            return self.at(step, group).momentum

        rates = schedules.lambda_lr(1.0, rate, total_steps=total_steps)
        momenta_table = (
            schedules.lambda_lr(1.0, momentum, total_steps=total_steps) if cycles_momentum else None
        )
        return Schedule(first.rate, rates, momentum=momenta_table)
