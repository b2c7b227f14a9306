"""What porting costs: the time for many parameter groups, and the memory for reading shards."""

import json
import pathlib
import tempfile

import jax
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
