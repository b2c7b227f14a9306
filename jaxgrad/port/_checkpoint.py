"""Finding the weights, the optimizer and the scheduler in a checkpoint."""

import copy
import dataclasses
import os
import pathlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from jaxgrad._bridge.tensors import require
from jaxgrad.port._files import CheckpointError, load_file
from jaxgrad.port._names import Patterns

_USUAL_KEYS = (
    "state_dict",
    "model_state_dict",
    "model",
    "model_state",
    "net",
    "network",
    "weights",
    "module",
)


@dataclasses.dataclass(repr=False)
class Checkpoint:
    """The content of a checkpoint file, with tensors on the CPU in their saved dtypes.

    Attributes:
        state_dict: The weights, without the prefixes that `DataParallel` and `torch.compile` add.
        optimizers: The `state_dict` of each optimizer, by its dotted key in the file.
        schedulers: Likewise for the schedulers.
        extra: Everything else at the top of the file, such as the epoch.
    """

    state_dict: dict[str, Any]
    optimizers: dict[str, Any]
    schedulers: dict[str, Any]
    extra: dict[str, Any]

    def load_into(self, model: Any, optimizer: Any = None, scheduler: Any = None) -> None:
        """Restore torch objects that were built as for the saved run, ready for `match` and `resume`.

        Nothing is written unless all of them fit. A tied weight may be saved under just one of its names.
        """
        own = model.state_dict(keep_vars=True)
        saved = {id(own[name]): tensor for name, tensor in self.state_dict.items() if name in own}
        problems = [f"{name} is not in the model" for name in self.state_dict if name not in own]
        for name, tensor in own.items():
            value = saved.get(id(tensor))
            if value is None:
                problems.append(f"{name} is not in the checkpoint")
            elif getattr(tensor, "shape", None) != getattr(value, "shape", None):
                problems.append(
                    f"{name} has shape {tuple(value.shape)}, but {tuple(tensor.shape)} in the model"
                )
            elif (twin := self.state_dict.get(name, value)) is not value and not twin.equal(value):
                problems.append(f"{name} is tied in the model, but not in the checkpoint")
        if optimizer is not None:
            problems += _misfits(optimizer, _only("optimizer", self.optimizers))
        if scheduler is not None:
            missing = scheduler.state_dict().keys() - _only("scheduler", self.schedulers).keys()
            problems += [
                f"the saved scheduler has no {n!r}: is it a {type(scheduler).__name__}?"
                for n in sorted(missing)
                if n[0] != "_"
            ]
        if problems:
            raise CheckpointError("the checkpoint does not fit:\n  " + "\n  ".join(problems))
        model.load_state_dict({name: saved[id(tensor)] for name, tensor in own.items()})
        for target, states in ((scheduler, self.schedulers), (optimizer, self.optimizers)):
            if target is not None:
                target.load_state_dict(copy.deepcopy(*states.values()))

    def __repr__(self) -> str:
        return (
            f"Checkpoint({len(self.state_dict)} tensors, optimizers={list(self.optimizers)}, "
            f"schedulers={list(self.schedulers)}, extra={list(self.extra)})"
        )


def _only(kind: str, states: dict[str, Any]) -> Any:
    if len(states) != 1:
        hint = f" ({', '.join(states)}): load the right one from checkpoint.{kind}s" if states else ""
        raise CheckpointError(f"the checkpoint has {len(states)} {kind}s{hint}")
    return next(iter(states.values()))


def _misfits(optimizer: Any, saved: dict[str, Any]) -> Iterator[str]:
    """torch pairs state with parameters by position, and does not check that it fits."""
    sizes = [
        [len(group["params"]) for group in groups]
        for groups in (saved["param_groups"], optimizer.param_groups)
    ]
    if sizes[0] != sizes[1]:
        yield f"the saved optimizer has groups of {sizes[0]} parameters, but this one of {sizes[1]}"
        return
    for g, (theirs, ours) in enumerate(zip(saved["param_groups"], optimizer.param_groups, strict=True)):
        for name in {"betas", "momentum", "alpha", "rho", "etas", "lr_decay"} & (theirs.keys() ^ ours.keys()):
            yield f"only one side has {name!r}: was the saved optimizer a {type(optimizer).__name__}?"
        for i, (index, param) in enumerate(zip(theirs["params"], ours["params"], strict=True)):
            for key, value in saved["state"].get(index, {}).items():
                if (
                    getattr(value, "ndim", 0)
                    and value.shape != param.shape
                    and key not in ("row_var", "col_var")
                ):
                    yield (
                        f"param_groups[{g}]['params'][{i}] has shape {tuple(param.shape)}, but its saved "
                        f"{key} {tuple(value.shape)}"
                    )


def _is_weights(node: Any) -> bool:
    if not isinstance(node, Mapping) or not all(isinstance(name, str) for name in node):
        return False
    values = [value for name, value in node.items() if not name.endswith("_extra_state")]
    return bool(values) and all(isinstance(value, require().Tensor) for value in values)


def _is_optimizer(node: Any) -> bool:
    return isinstance(node, Mapping) and {"state", "param_groups"} <= node.keys()


def _is_scheduler(node: Any) -> bool:
    return isinstance(node, Mapping) and ("_last_lr" in node or {"last_epoch", "base_lrs"} <= node.keys())


def _find(node: Any, wanted: Callable[[Any], bool], path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    if wanted(node):
        yield ".".join(path), node
    elif isinstance(node, Mapping | list | tuple) and len(path) < 3 and not _is_optimizer(node):
        for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from _find(child, wanted, (*path, str(key)))


def _stripped(path: pathlib.Path, weights: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    def strip(names: list[str]) -> list[str]:
        while all(name.startswith("module.") for name in names):
            names = [name.removeprefix("module.") for name in names]
        return names

    names = [".".join(part for part in name.split(".") if part != "_orig_mod") for name in weights]
    prefix = prefix and prefix.rstrip(".") + "."
    if not any(name.startswith(prefix) for name in names):
        names = strip(names)
    chosen = [
        (n.removeprefix(prefix), t)
        for n, t in zip(names, weights.values(), strict=True)
        if n.startswith(prefix)
    ]
    if not chosen:
        raise CheckpointError(f"no name in {path} starts with {prefix!r}; the first is {names[0]!r}")
    result = dict(zip(strip([name for name, _ in chosen]), (tensor for _, tensor in chosen), strict=True))
    if len(result) < len(chosen):
        raise CheckpointError(f"{path} has the same names with and without '_orig_mod.': choose with prefix=")
    return result


def read_checkpoint(
    path: str | os.PathLike[str], *, key: str | None = None, prefix: str = "", ignore: Iterable[str] = ()
) -> Checkpoint:
    """Read a file from `torch.save`, Lightning or safetensors. No code from the file is run.

    Args:
        path: The file.
        key: The dotted key of the weights, if the file holds several sets or uses an unusual key.
        prefix: Keep only the weights under this name, and remove it: "model" for a Lightning module that
            holds its network as `self.model`.
        ignore: Names to leave out, without the prefixes, such as buffers that the model no longer has. As in
            `match`, a name covers everything under it and `*` stands for one part.

    Raises:
        CheckpointError: The file is truncated, damaged, foreign or ambiguous, or holds pickled objects.
    """
    path = pathlib.Path(path)
    content = load_file(path)
    found = dict(_find(content, _is_weights))
    if key is None:
        usual = [name for name in found if name.split(".")[0] in _USUAL_KEYS]
        if not found:
            held = (
                f"the keys {list(content)[:8]}"
                if isinstance(content, Mapping)
                else f"a {type(content).__name__}"
            )
            raise CheckpointError(f"{path} holds no state_dict, only {held}")
        if len(usual or found) > 1:
            raise CheckpointError(
                f"{path} is ambiguous: it has weights under {usual or list(found)}. Choose with key="
            )
        (key,) = usual or found
    if key not in found:
        raise CheckpointError(f"{path} has no weights under {key!r}, only under {list(found)}")
    optimizers, schedulers = dict(_find(content, _is_optimizer)), dict(_find(content, _is_scheduler))
    used = {name.split(".")[0] for name in (key, *optimizers, *schedulers)}
    extra = (
        {k: v for k, v in content.items() if str(k) not in used}
        if key and isinstance(content, Mapping)
        else {}
    )
    ignored = Patterns("ignore", ignore)
    weights = {name: x for name, x in _stripped(path, found[key], prefix).items() if not ignored.find(name)}
    if unused := ignored.unused():
        raise CheckpointError(f"{unused[0]} in {path}")
    return Checkpoint(weights, optimizers, schedulers, extra)
