"""Take a language model from a Trainer's checkpoint to Flax, check it, train on, and hand it back.

"smollm2" is SmolLM2-135M-Instruct with LoRA, whose Flax layers are under `scan`. "t5" is t5-small, with all
its weights trained by transformers' Adafactor. The process may allocate 6 GB. The run has to end within 1% of
where an uninterrupted one does, as a share of how far that one moved.
"""

import argparse
import gc
import resource
import tempfile
from typing import Any

import jax
import peft
import torch
import transformers
from flax import nnx

import jaxgrad
from examples import flax_llama, flax_t5
from jaxgrad import parity, port

CAP = 6 * 10**9
STEPS, SAVED, WATCHED, HANDED_BACK = 6, 2, 2, 5
TOKENS = 24
TEXT = (
    "A port is right if it computes the same function, and takes the same steps. Two frameworks round in "
    "different orders, so their numbers always differ a little. The question is whether they differ by more "
    "than rounding can explain. To answer it, run both sides again with twice the digits. What is left then "
    "is the formula, and a fault in that stands out clearly. A second question is whether the port loses "
    "more digits than the original does. If so, a sum or a softmax probably runs in half precision. Both "
    "questions have to be asked of the gradients too, and of every step that the optimizer takes. Only then "
    "is it safe to move a long run from one framework to the other."
)


def passages(name: str) -> list[list[int]]:
    ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT).input_ids
    return [ids[i * TOKENS : (i + 1) * TOKENS] for i in range(STEPS)]


class SmolLM2:
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    optimizer = "adamw_torch_fused"
    trained: type = nnx.LoRAParam
    inputs: tuple[str, ...] = ("input_ids",)

    def torch_model(self) -> Any:
        torch.manual_seed(0)
        base = transformers.AutoModelForCausalLM.from_pretrained(self.name, dtype="float32", use_cache=False)
        config = peft.LoraConfig(
            r=8, lora_alpha=16, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"
        )
        return peft.get_peft_model(base, config)

    def mapping(self, model: Any) -> port.Mapping:
        net = nnx.eval_shape(lambda: flax_llama.Llama(model.config, nnx.Rngs(0), rank=8, scale=16 / 8))
        return port.match(model, net, flax_llama.RENAME)

    def row(self, ids: list[int]) -> dict[str, list[int]]:
        return {"input_ids": ids, "labels": ids}

    def loss(self, net: Any, batch: dict[str, jax.Array]) -> jax.Array:
        return jaxgrad.nn.functional.cross_entropy(net(batch["input_ids"])[:, :-1], batch["labels"][:, 1:])


class T5:
    name = "google-t5/t5-small"
    optimizer = "adafactor"
    trained: type = nnx.Param
    inputs: tuple[str, ...] = ("input_ids", "decoder_input_ids")

    def torch_model(self) -> Any:
        """Without dropout, whose random numbers differ between the frameworks."""
        return transformers.AutoModelForSeq2SeqLM.from_pretrained(
            self.name, dropout_rate=0.0, use_cache=False
        )

    def mapping(self, model: Any) -> port.Mapping:
        return port.match(
            model, nnx.eval_shape(lambda: flax_t5.T5(model.config, nnx.Rngs(0))), flax_t5.RENAME
        )

    def row(self, ids: list[int]) -> dict[str, list[int]]:
        """The second half is to follow from the first."""
        half = TOKENS // 2
        return {"input_ids": ids[:half], "decoder_input_ids": [0, *ids[half:-1]], "labels": ids[half:]}

    def loss(self, net: Any, batch: dict[str, jax.Array]) -> jax.Array:
        logits = net(batch["input_ids"], batch["decoder_input_ids"])
        return jaxgrad.nn.functional.cross_entropy(logits, batch["labels"])


def new_trainer(task: SmolLM2 | T5, folder: str) -> Any:
    gc.collect()  # An earlier Trainer refers to itself, and holds a model.
    arguments = transformers.TrainingArguments(
        folder,
        optim=task.optimizer,
        learning_rate=3e-4,
        weight_decay=0.01,
        max_steps=STEPS,
        save_steps=SAVED,
        per_device_train_batch_size=1,
        train_sampling_strategy="sequential",
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
    )
    rows = [task.row(ids) for ids in passages(task.name)]
    return transformers.Trainer(task.torch_model(), arguments, train_dataset=rows)


def trained_weights(model: torch.nn.Module) -> torch.Tensor:
    return torch.cat([p.detach().flatten() for p in model.parameters() if p.requires_grad])


def train_in_torch(task: SmolLM2 | T5, folder: str, checkpoint: str | None = None) -> torch.Tensor:
    trainer = new_trainer(task, folder)
    trainer.train(resume_from_checkpoint=checkpoint)
    return trained_weights(trainer.model)


def through_flax(task: SmolLM2 | T5, folder: str, source: str, target: str) -> None:
    @nnx.jit
    def train_step(net: Any, optimizer: nnx.Optimizer, batch: dict[str, jax.Array]) -> None:
        optimizer.update(net, nnx.grad(task.loss, argnums=nnx.DiffState(0, task.trained))(net, batch))

    trainer = new_trainer(task, folder)
    trainer.create_optimizer_and_scheduler(STEPS)
    objects = trainer.model, trainer.optimizer, trainer.lr_scheduler
    batches = [{name: x.numpy() for name, x in batch.items()} for batch in trainer.get_train_dataloader()]
    saved = port.read_checkpoint(source)
    saved.load_into(*objects)
    mapping = task.mapping(trainer.model)
    optimizer = port.resume(mapping, *objects[1:])

    inputs = {name: batches[0][name] for name in task.inputs}
    report = parity.check_model(
        mapping, kwargs=inputs, modes=("eval",), torch_fn=lambda model, **inputs: model(**inputs).logits
    )

    print(report)
    report.assert_ok()

    with parity.watch(trainer.model, WATCHED) as run:
        trainer.train(resume_from_checkpoint=source)
    report = parity.check_run(run, mapping, optimizer, train_step, batches[SAVED:])
    print(report)
    report.assert_ok()

    for batch in batches[SAVED:HANDED_BACK]:
        train_step(mapping.flax_model, optimizer, batch)
    saved.load_into(*objects)  # The Trainer went on while it was watched.
    port.hand_back(mapping, optimizer, *objects[1:])
    port.write_checkpoint(target, *objects, like=saved)


def main() -> None:
    tasks: dict[str, SmolLM2 | T5] = {"smollm2": SmolLM2(), "t5": T5()}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=tasks)
    task = tasks[parser.parse_args().model]
    resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        train_in_torch(task, f"{folder}/whole")
        through_flax(task, f"{folder}/watched", f"{folder}/whole/checkpoint-{SAVED}", f"{folder}/back")
        end = train_in_torch(task, f"{folder}/rest", f"{folder}/back")
        whole = task.torch_model()
        start = trained_weights(whole)
        port.read_checkpoint(f"{folder}/whole/checkpoint-{STEPS}").load_into(whole)
    share = float((end - trained_weights(whole)).norm() / (trained_weights(whole) - start).norm())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 10**6
    print(f"The run through Flax ends {share:.1e} of the displacement away from the uninterrupted one.")
    print(f"The process had at most {peak:.1f} GB in memory.")
    if not share < 0.01:
        raise SystemExit("That is too far.")


if __name__ == "__main__":
    main()
