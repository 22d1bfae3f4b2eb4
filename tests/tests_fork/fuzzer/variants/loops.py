"""Loops that are subclassed or replaced, and epochs that end early."""

from collections import OrderedDict

from tests_fork.fuzzer.program_spec import register_variant


@register_variant(weight=2, claims="epoch_loop")
def subclass_epoch_loop(program, rng):
    kind = rng.choice(["records calls", "custom run", "two batches at once"])

    class Loop(program.pl.loops._TrainingEpochLoop):
        def advance(self, data_fetcher):
            program.trace.add("advance", self.batch_idx)
            super().advance(data_fetcher)
            if kind == "two batches at once" and not self.done:
                super().advance(data_fetcher)

        def run(self, data_fetcher):
            if kind != "custom run":
                return super().run(data_fetcher)
            self.reset()
            self.on_run_start(data_fetcher)
            while not self.done and not data_fetcher.done:
                self.advance(data_fetcher)
                self.on_advance_end(data_fetcher)
                self.on_iteration_done()
            return None

    _use_epoch_loop(program, Loop)


@register_variant(weight=2, claims="epoch_loop", excludes="manual use_unsized_data")
def override_advance(program, rng):
    """Overrides `advance` without the calls that the fork adds to the loop."""
    call = program.pl.trainer.call

    class Loop(program.pl.loops._TrainingEpochLoop):
        def advance(self, data_fetcher):
            trainer = self.trainer
            progress = self.batch_progress
            logs = self.trainer._logger_connector
            batch = trainer.precision_plugin.convert_input(next(data_fetcher)[0])
            index = self.batch_idx + 1
            progress.is_last_batch = data_fetcher.done
            progress.increment_ready()
            logs.on_batch_start(batch)
            progress.increment_started()
            output = self.automatic_optimization.run(
                trainer.optimizers[0], index, OrderedDict(batch=batch, index=index)
            )
            progress.increment_processed()
            self.update_lr_schedulers("step", update_plateau_schedulers=False)
            call._call_lightning_module_hook(trainer, "on_train_batch_end", output, batch, index)
            logs.on_batch_end()
            progress.increment_completed()
            logs.update_train_step_metrics()

    _use_epoch_loop(program, Loop)


def _use_epoch_loop(program, cls):
    def replace(trainer):
        trainer.fit_loop.epoch_loop = cls(trainer, trainer.min_steps, trainer.max_steps)

    program.trainer_setup_hooks.insert(0, replace)


@register_variant(weight=3, excludes="manual")
def use_custom_optimization_loop(program, rng):
    base = program.pl.loops.optimization._AutomaticOptimization

    class RunsTwice(base):
        def run(self, optimizer, batch_idx, kwargs):
            super().run(optimizer, batch_idx, kwargs)
            return super().run(optimizer, batch_idx, kwargs)

    class NeverAccumulates(base):
        def run(self, optimizer, batch_idx, kwargs):
            closure = self._make_closure(kwargs, optimizer, batch_idx)
            self._optimizer_step(batch_idx, closure)
            return closure.consume_result().asdict()

    class CustomBackward(base):
        def _make_backward_fn(self, optimizer):
            return lambda loss: self.trainer.strategy.backward(loss / 2, optimizer)

    class PlainPyTorch(base):
        def run(self, optimizer, batch_idx, kwargs):
            result = self._training_step(kwargs)
            optimizer.zero_grad()
            self.trainer.lightning_module.backward(result.closure_loss)
            optimizer.step(lambda: result.loss)
            self.optim_progress.optimizer.step.increment_completed()
            return result.asdict()

    cls = rng.choice([RunsTwice, NeverAccumulates, CustomBackward, PlainPyTorch])

    def replace(trainer):
        trainer.fit_loop.epoch_loop.automatic_optimization = cls(trainer)

    program.trainer_setup_hooks.append(replace)


@register_variant(weight=3)
def end_epoch_early(program, rng):
    kind = rng.choice(["minus one", "should_stop", "StopIteration"])
    last_batch_index = rng.randint(1, 2)

    @program.add_module_mixin
    class EarlyEpochEndMixin:
        def on_train_batch_start(self, batch, batch_idx):
            super().on_train_batch_start(batch, batch_idx)
            if (self.current_epoch, batch_idx) != (0, last_batch_index):
                return None
            if kind == "StopIteration":
                raise StopIteration
            self.trainer.should_stop = kind == "should_stop"
            return -1 if kind == "minus one" else None


@register_variant(excludes="epoch_loop retry use_unsized_data log_synced_loss log_metric_objects")
def pass_iterator_to_step(program, rng):
    @program.add_module_mixin
    class DataloaderIterMixin:
        def training_step(self, dataloader_iter):
            batch, index, _ = next(dataloader_iter)
            return super().training_step(self.trainer.precision_plugin.convert_input(batch), index)
