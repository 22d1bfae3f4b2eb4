"""Calls before and after `fit`, and other entry points that are called during it."""

import copy
import warnings
from pathlib import Path

import torch
from torch.utils.data import DataLoader

from tests_fork.fuzzer.program_spec import register_variant


def _create_loader(program):
    return DataLoader(program.create_batches(9, 2, lambda *_: 3), batch_size=None)


def _copy_without_resume_state(path):
    """Returns the path of a copy without the fork's resume state, from which both resume in the same way."""
    if is_distributed := torch.distributed.is_initialized():
        torch.distributed.barrier()
    checkpoint = torch.load(path, weights_only=False)
    checkpoint["loops"].pop("resume", None)
    if checkpoint.pop("is_average_applied", False):
        checkpoint["current_model_state"] = checkpoint["state_dict"]
    torch.save(checkpoint, copy_path := f"{path}.{torch.distributed.get_rank() if is_distributed else 0}")
    return copy_path


@register_variant(
    weight=3, claims="script", excludes="sharding set_limits"
)  # under `max_steps`, upstream enters a finished epoch again
def resume_checkpoint(program, rng):
    first_limit = rng.choice([{"max_epochs": 1}, {"max_steps": 2}])

    def run_script():
        trainer = program.create_trainer(**first_limit)
        program.fit(trainer, program.create_module())
        trainer.save_checkpoint("halfway.ckpt")
        program.fit(
            program.create_trainer(), program.create_module(), ckpt_path=_copy_without_resume_state("halfway.ckpt")
        )

    program.script = run_script


def _reset_epoch_progress(checkpoint):
    for tracker in checkpoint["loops"]["fit_loop"]["epoch_progress"].values():
        tracker.update(dict.fromkeys(tracker, 0))


def _reset_all_progress(checkpoint):
    def reset(progress):
        return {key: reset(value) if isinstance(value, dict) else type(value)() for key, value in progress.items()}

    fit_loop = checkpoint["loops"]["fit_loop"]
    fit_loop.update({key: reset(value) for key, value in fit_loop.items() if key.endswith("progress")})


def _remove_loops(checkpoint):
    checkpoint["loops"] = None


# With an average, the fork continues from the unaveraged weights, which upstream does not save after training.
@register_variant(weight=2, claims="script", excludes="sharding set_limits average_weights")
def edit_checkpoint(program, rng):
    """The checkpoint keeps the fork's resume state, which must not undo the edit."""
    first_limit = rng.choice([{"max_epochs": 1}, {"max_steps": 2}])
    edit = rng.choice([_reset_epoch_progress, _reset_all_progress, _remove_loops])
    program.add_hook("on_load_checkpoint", lambda module, checkpoint: edit(checkpoint))

    def run_script():
        trainer = program.create_trainer(**first_limit)
        program.fit(trainer, program.create_module())
        trainer.save_checkpoint("halfway.ckpt")
        program.fit(program.create_trainer(), program.create_module(), ckpt_path="halfway.ckpt")

    program.script = run_script


@register_variant(weight=2, claims="script", excludes="sharding set_limits")
def restore_custom_position(program, rng):
    """A datamodule saves its offset in mid-epoch, or its shard after an epoch.

    Only the samples are compared with upstream, because the fork also restores random numbers and logged values.

    """
    has_shards = rng.random() < 0.5
    samples = []

    class PositionDataModule(program.pl.LightningDataModule):
        position = 0

        def state_dict(self):
            batch_count = self.trainer.fit_loop.epoch_loop.batch_progress.current.processed
            return {"position": self.position if has_shards else batch_count}

        def load_state_dict(self, state):
            self.position = state["position"]

        def train_dataloader(self):
            batches = self.trainer.lightning_module.get_train_batches()
            offset = self.position % len(batches)
            self.position += has_shards
            return DataLoader(batches[offset:] + batches[:offset], batch_size=None)

    def save(module, *_):
        if not has_shards and module.trainer.fit_loop.total_batch_idx == 1:
            module.trainer.save_checkpoint("position.ckpt")

    def run_script():
        options = {"reload_dataloaders_every_n_epochs": int(has_shards), "max_epochs": 1}
        trainer = program.create_trainer(**options)
        program.fit(trainer, program.create_module(), datamodule=PositionDataModule())
        if has_shards:  # upstream skips a shard after a save from inside `on_train_epoch_end`
            trainer.save_checkpoint("position.ckpt")
            options["max_epochs"] = 3
        if not Path("position.ckpt").exists():
            return
        samples.clear()
        event_count = len(program.trace.events)
        trainer = program.create_trainer(callbacks=[], enable_checkpointing=False, **options)
        with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
            warnings.simplefilter("ignore")
            program.fit(trainer, program.create_module(), datamodule=PositionDataModule(), ckpt_path="position.ckpt")
        del program.trace.events[event_count:]
        program.trace.add("resumed samples", samples)

    program.add_hook("on_train_batch_end", save)
    program.add_hook("on_train_batch_start", lambda module, batch, index: samples.append(batch))
    program.script = run_script


@register_variant(weight=2, claims="script")
def fit_twice(program, rng):
    should_reuse_trainer = rng.random() < 0.5

    def run_script():
        trainer = program.create_trainer(max_epochs=1)
        module = program.create_module()
        program.fit(trainer, module)
        trainer.fit_loop.max_epochs = 2
        program.fit(trainer if should_reuse_trainer else program.create_trainer(max_epochs=1), module)

    program.script = run_script


@register_variant(claims="script")
def evaluate_before_and_after(program, rng):
    program.enable_validation()

    def run_script():
        trainer = program.create_trainer(inference_mode=False)
        module = program.create_module()
        program.trace.add("metrics of validate", *trainer.validate(module, verbose=False))
        program.fit(trainer, module)
        program.trace.add("predictions", trainer.predict(module, _create_loader(program)))

    program.script = run_script


@register_variant(claims="script", excludes="sharding")
def recover_from_an_error(program, rng):
    hook = rng.choice(["step", "on_before_backward", "on_after_backward", "on_train_batch_end"])
    calls = []

    def fail_once(module, *_):
        calls.append(hook)
        if len(calls) == 2:
            raise InterruptedError

    def run_script():
        trainer = program.create_trainer()
        try:
            program.fit(trainer, program.create_module())
        except InterruptedError:
            if hook == "on_train_batch_end" and trainer.enable_validation and trainer.val_check_batch == 2:
                program.trace.discard_reason = "the resumed run leaves out a validation that was due"
            trainer.save_checkpoint("rescued.ckpt")
            program.fit(
                program.create_trainer(), program.create_module(), ckpt_path=_copy_without_resume_state("rescued.ckpt")
            )

    program.add_hook(hook, fail_once)
    program.script = run_script


@register_variant(weight=2, excludes="sharding")
def evaluate_in_mid_fit(program, rng):
    entry_point = rng.choice(["validate", "predict"])
    should_reuse_trainer = rng.random() < 0.7
    program.enable_validation()
    program.options["inference_mode"] = False

    def evaluate(module):
        fit_trainer = module.trainer
        if fit_trainer.current_epoch == 0:
            state = copy.deepcopy(fit_trainer.state)
            hook = module._current_fx_name
            wrapper = fit_trainer.strategy.model
            trainer = (
                fit_trainer
                if should_reuse_trainer
                else program.create_trainer(callbacks=[], enable_checkpointing=False)
            )
            program.trace.add(entry_point, getattr(trainer, entry_point)(module, _create_loader(program)))
            module.trainer = fit_trainer
            module._current_fx_name = hook
            fit_trainer.state = state
            fit_trainer.strategy.model = wrapper

    program.add_hook("on_train_epoch_end", evaluate)


@register_variant(excludes="sharding")
def save_in_a_hook(program, rng):
    def save(module, *_):
        if module.trainer.fit_loop.epoch_loop.total_batch_idx == 1:
            module.trainer.save_checkpoint("from_hook.ckpt")

    program.add_hook(rng.choice(["on_train_batch_start", "on_after_backward", "on_train_batch_end"]), save)


@register_variant(distributed=True, excludes="retry")
def add_custom_collectives(program, rng):
    def all_reduce_total(module, *_):
        total = torch.tensor([1.0 + module.global_rank])
        torch.distributed.all_reduce(total)
        program.trace.add("total", total)

    hooks = ["step", "on_train_batch_start", "on_before_backward", "on_after_backward", "on_before_optimizer_step"]
    for hook in rng.sample(hooks, 2):
        program.add_hook(hook, all_reduce_total)


@register_variant(weight=0.5, distributed=True, claims="script teardown", excludes="sharding")
def destroy_the_process_group(program, rng):
    def destroy(module):
        module.trainer.strategy.barrier()
        torch.distributed.destroy_process_group()

    program.add_hook("on_train_end", destroy)
