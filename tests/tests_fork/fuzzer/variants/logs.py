"""`self.log`, and the callbacks that act on it."""

import torch
import torchmetrics

from tests_fork.fuzzer.compare import MANUAL_STEP_HOOKS
from tests_fork.fuzzer.program_spec import register_variant
from tests_fork.fuzzer.variants.observers import AFTER_BACKWARD, AROUND_BATCHES, BEFORE_BACKWARD

_CONVERTERS = {
    "float": lambda number: number,
    "int": lambda number: int(10 * number),
    "tensor": lambda number: torch.tensor(number),
    "double": lambda number: torch.tensor(number, dtype=torch.float64),
    "half": lambda number: torch.tensor([number], dtype=torch.bfloat16),
}


def _add_logging_hook(program, rng, hook, name, value_types=None, every_n_batches=1, **options):
    """Logs a positive number that differs between the ranks and between the batches."""
    value_types = value_types or [rng.choice(list(_CONVERTERS))]
    is_batch_hook = hook not in AROUND_BATCHES
    on_step, on_epoch = rng.choice([(True, False), (True, True), (False, True)]) if is_batch_hook else (False, True)
    reduce_fx = rng.choice(["mean", "mean", "sum", "max", "min"])
    options = {"reduce_fx": reduce_fx, "prog_bar": rng.random() < 0.3, **options}
    if options.get("sync_dist") and hook in BEFORE_BACKWARD:
        program.trace.synced_before_backward.add(name)
    if options.get("sync_dist") and on_epoch and options["reduce_fx"] == "mean":
        program.trace.synced_means.add(f"{name}_epoch" if on_step else name)

    def action(module, *_):
        index = module.trainer.fit_loop.epoch_loop.total_batch_idx + 1
        if index % every_n_batches == 0 and (module.global_rank == 0 or not options.get("rank_zero_only")):
            value = _CONVERTERS[value_types[index % len(value_types)]](1 / 3 + module.global_rank + index / 7)
            size = program.get_batch_size(module.global_rank, index)
            if (
                options.get("sync_dist")
                and hook in MANUAL_STEP_HOOKS
                and program.has_explicit_strategy
                and not module.automatic_optimization
            ):
                program.trace.synced_in_manual_step.add(name)
            module.log(name, value, on_step=on_step, on_epoch=on_epoch, batch_size=size, **options)

    program.add_hook(hook, action)


@register_variant(weight=5)
def log_synced_loss(program, rng):
    on_epoch = rng.random() < 0.5
    program.trace.synced_before_backward.add("loss")
    program.trace.synced_means.add("loss_epoch")
    program.add_hook("step", lambda module, loss, _: module.log("loss", loss, sync_dist=True, on_epoch=on_epoch))


@register_variant(weight=4)
def log_synced_in_hooks(program, rng):
    hooks = BEFORE_BACKWARD + AFTER_BACKWARD + AROUND_BATCHES
    for hook in rng.sample(hooks, rng.choice([1, 3, len(hooks)])):
        _add_logging_hook(program, rng, hook, f"synced in {hook} hook", sync_dist=True)


@register_variant(weight=2)
def log_unsynced_values(program, rng):
    for hook in rng.sample(BEFORE_BACKWARD + AFTER_BACKWARD + AROUND_BATCHES, 2):
        _add_logging_hook(program, rng, hook, f"own in {hook} hook")


@register_variant()
def log_intermittently(program, rng):
    _add_logging_hook(
        program,
        rng,
        rng.choice(["step", "on_train_batch_end"]),
        "rare",
        every_n_batches=rng.randint(2, 4),
        sync_dist=True,
    )


@register_variant()
def log_changing_dtypes(program, rng):
    _add_logging_hook(program, rng, "step", "changing", value_types=rng.sample(list(_CONVERTERS), 3), sync_dist=True)


@register_variant()
def log_name_twice(program, rng):
    state = rng.getstate()
    for value_type in ("float", "tensor"):
        rng.setstate(state)
        _add_logging_hook(program, rng, "step", "twice", value_types=[value_type], sync_dist=True)


@register_variant()
def log_on_rank_zero(program, rng):
    _add_logging_hook(program, rng, rng.choice(["step", "on_train_batch_end"]), "first rank", rank_zero_only=True)


@register_variant()
def log_dict_with_new_names(program, rng):
    def action(module, loss, index):
        values = {f"batch {index}": loss, f"epoch {module.current_epoch}": float(module.global_rank)}
        program.trace.synced_before_backward.update(values)
        module.log_dict(values, sync_dist=True)

    program.add_hook("step", action)


@register_variant(distributed=True, excludes="teardown")
def log_to_custom_group(program, rng):
    program.add_hook("on_train_start", lambda module: setattr(program, "group", torch.distributed.group.WORLD))
    program.trace.synced_before_backward.add("grouped")
    program.add_hook("step", lambda m, loss, _: m.log("grouped", loss, sync_dist=True, sync_dist_group=program.group))


@register_variant(weight=3)
def log_metric_objects(program, rng):
    kind = rng.choice(["sum state", "list state", "collection", "by hand"])
    on_step = rng.random() < 0.5

    @program.add_module_mixin
    class MetricMixin:
        def __init__(self):
            super().__init__()
            parts = [torchmetrics.MeanAbsoluteError(), torchmetrics.MeanSquaredError()]
            self.metric = {
                "list state": torchmetrics.SpearmanCorrCoef(),
                "collection": torchmetrics.MetricCollection(parts),
            }.get(kind, parts[0])

        def compute_loss(self, batch, index):
            self.metric(batch[:, 0].float(), batch[:, 1].float())
            if kind != "by hand":
                values = self.metric if kind == "collection" else {"metric": self.metric}
                self.log_dict(values, on_step=on_step, on_epoch=True)
            return super().compute_loss(batch, index)

        def on_train_epoch_end(self):
            if kind == "by hand":
                self.log("metric", self.metric.compute())
                self.metric.reset()
            super().on_train_epoch_end()


def _add_monitored_metric(program, rng):
    if rng.random() < 0.5:
        program.enable_validation()
        return "val"
    program.trace.synced_before_backward.add("monitored")
    options = {"on_step": False, "on_epoch": True, "sync_dist": True, "batch_size": 1}
    program.add_hook("step", lambda module, loss, _: module.log("monitored", loss, **options))
    return "monitored"


@register_variant(weight=3, excludes="sharding")
def add_model_checkpoint(program, rng):
    options = rng.choice([
        {"save_last": True},
        {"every_n_train_steps": 2, "save_top_k": -1},
        {
            "monitor": _add_monitored_metric(program, rng),
            "save_top_k": 2,
        },  # upstream's `save_last` would wait for an improvement
    ])
    program.callbacks.append(lambda: program.pl.callbacks.ModelCheckpoint("saved", **options))


@register_variant()
def add_early_stopping(program, rng):
    monitor = _add_monitored_metric(program, rng)
    mode = rng.choice(["min", "max"])
    program.options["max_epochs"] = 3
    program.callbacks.append(lambda: program.pl.callbacks.EarlyStopping(monitor, patience=1, mode=mode))


@register_variant(claims="scheduler", excludes="manual")
def add_plateau_scheduler(program, rng):
    monitor = _add_monitored_metric(program, rng)
    scheduler_class = torch.optim.lr_scheduler.ReduceLROnPlateau
    program.scheduler = lambda optimizer: {
        "scheduler": scheduler_class(optimizer, "max", patience=0),
        "monitor": monitor,
    }


@register_variant()
def add_learning_rate_monitor(program, rng):
    program.callbacks.append(lambda: program.pl.callbacks.LearningRateMonitor(log_momentum=True))
