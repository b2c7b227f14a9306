"""What porting costs: the time for many parameter groups, for many layers, and the memory for shards."""

import json
import pathlib
import tempfile
from collections.abc import Callable

import jax
import numpy as np
import safetensors.torch
import torch
from flax import nnx

from benchmarks.timing import Side, in_new_process, interleave, peak_growth, print_table, ratio
from jaxgrad import port

LAYERS, WIDTH, SHARDS = 32, 2048, 8


def _ported(groups: int, compact: bool, in_nnx: bool) -> Side:
    """One group for each layer, with a scheduler. It is ported, and its step is traced."""
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(groups)))
    optimizer = torch.optim.AdamW([{"params": layer.parameters()} for layer in model])
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100)
    net = nnx.Sequential(*(nnx.Linear(2, 2, rngs=nnx.Rngs(0)) for _ in range(groups)))

    def without_flax() -> None:
        tx, state, params = port.from_torch(optimizer, model.named_parameters(), scheduler, compact=compact)
        jax.eval_shape(tx.update, params, state, params)

    def with_nnx() -> None:
        ours = port.resume(port.match(model, net), optimizer, scheduler, compact=compact)
        nnx.eval_shape(lambda net, ours: ours.update(net, nnx.state(net)), net, ours)

    return Side(with_nnx if in_nnx else without_flax)


def groups(rounds: int) -> None:
    rows = []
    for name, in_nnx in {"from_torch": False, "resume into NNX": True}.items():
        sides = {
            f"{n} {compact}": _ported(n, compact, in_nnx) for n in (10, 100) for compact in (False, True)
        }
        times = interleave(sides, min(rounds, 3))
        rows.append([name, *(ratio(times, f"100 {compact}", f"10 {compact}") for compact in (False, True))])
    print_table("100 groups, to 10", ["Porting and tracing a step", "Default", "compact=True"], rows)


def _read_shards(folder: str, stacked: bool) -> int:
    with torch.device("meta"):
        model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, False) for _ in range(LAYERS)))

    def layer(rngs: nnx.Rngs) -> nnx.Linear:
        return nnx.Linear(WIDTH, WIDTH, use_bias=False, rngs=rngs)

    if stacked:
        mapping = port.match(
            model, nnx.eval_shape(lambda: nnx.vmap(layer)(nnx.Rngs(0).split(LAYERS))), {"*": ""}
        )
    else:
        mapping = port.match(
            model, nnx.eval_shape(lambda: nnx.Sequential(*(layer(nnx.Rngs(0)) for _ in model)))
        )
    return peak_growth(lambda: mapping.copy_weights(port.read_checkpoint(folder).state_dict))


def shards(rounds: int) -> None:
    files = {
        f"{i}.weight": f"model-{i * SHARDS // LAYERS + 1:05}-of-{SHARDS:05}.safetensors"
        for i in range(LAYERS)
    }
    size, rows = LAYERS * WIDTH * WIDTH * 4, []
    with tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
        for shard in set(files.values()):
            tensors = {name: torch.randn(WIDTH, WIDTH) for name, file in files.items() if file == shard}
            safetensors.torch.save_file(tensors, pathlib.Path(folder, shard))
        for name, stacked in {"separate layers": False, "stacked layers": True}.items():
            extra = in_new_process(_read_shards, folder, stacked) - size
            rows.append([name, f"{extra / (size / SHARDS):.2f}"])
    print_table(
        f"Reading {SHARDS} shards into an abstract model", ["Model", "Shards' worth beyond the model"], rows
    )


def _experts(count: int) -> torch.nn.Module:
    return torch.nn.ModuleDict({"experts": torch.nn.ModuleList(torch.nn.Linear(2, 3) for _ in range(count))})


def _matching(count: int, name: str, is_stacked: bool = False) -> Side:
    """Under any name but "experts" it ends in a `MatchError`, unless the layers are stacked."""
    model = _experts(count)
    layer = {"kernel": np.zeros((2, 3)), "bias": np.zeros(3)}
    ours = jax.tree.map(lambda x: np.stack([x] * count), layer) if is_stacked else [layer] * count

    def run() -> None:
        try:
            port.match(model, {name: ours}, {"experts.*": name} if is_stacked else None)
        except port.MatchError as error:
            str(error)

    return Side(run)


def _loading(folder: pathlib.Path, layers: int, files: int) -> Side:
    folder.mkdir()
    model = _experts(layers)
    shards: dict[str, dict[str, torch.Tensor]] = {}
    for i, (name, tensor) in enumerate(model.state_dict().items()):
        shards.setdefault(f"model-{i * files // (2 * layers) + 1:05}-of-{files:05}.safetensors", {})[name] = (
            tensor
        )
    for shard, tensors in shards.items():
        safetensors.torch.save_file(tensors, folder / shard)
    index = {"weight_map": {name: shard for shard, tensors in shards.items() for name in tensors}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return Side(lambda: port.read_checkpoint(folder).load_into(model))


def growth(rounds: int) -> None:
    """Ten times the model should take about ten times as long."""
    with tempfile.TemporaryDirectory() as name:
        folder = pathlib.Path(name)
        makers: dict[str, Callable[[int], Side]] = {
            "match: 1,000 layers to 100": lambda n: _matching(n, "experts"),
            "the same into a stack": lambda n: _matching(n, "moe", is_stacked=True),
            "a MatchError with its advice": lambda n: _matching(n, "moe"),
            "reading and load_into: 1,000 layers to 100": lambda n: _loading(folder / f"one{n}", n, 1),
            "the same in 500 shards and in 50": lambda n: _loading(folder / f"many{n}", n, n // 2),
        }
        rows = []
        for label, make in makers.items():
            times = interleave({"small": make(100), "large": make(1000)}, rounds)
            rows.append([label, f"{np.median(times['large']):.2f}", ratio(times, "large", "small")])
    print_table("Ten times the model", ["Work", "Seconds for the larger", "To the smaller"], rows)
