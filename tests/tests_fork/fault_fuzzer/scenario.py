"""Generates a scenario from a seed: a program, and the faults that are injected into it."""

import random
from dataclasses import dataclass, field

# Faults that are injected after a forward pass on finite data. Only "nan_gradient" leaves the microbatch valid.
AFTER_FORWARD = ("nan_loss", "inf_loss", "none_after_forward", "zero_weight", "nan_gradient")
RAISED_AFTER_FORWARD = ("raises", "raises_in_backward")
EXCEPTIONS = ("unreadable", "raises_on_nan", *RAISED_AFTER_FORWARD)
WITHOUT_FORWARD = ("none", "none_batch", "unreadable")
VALIDATION_BATCHES = 3


@dataclass
class Scenario:
    seed: int
    loop: str = "automatic"
    world_size: int = 1
    epoch_count: int = 1
    window_size: int = 1
    no_sync: bool = True
    is_weighted: bool = False
    clip_threshold: float | None = None
    optimizer: str = "sgd"
    ddp: dict = field(default_factory=dict)
    layers: tuple = ()
    metrics: tuple = ()
    loader: str = "map"
    worker_count: int = 0
    start_method: str = "fork"  # of the workers
    lengths: tuple = (4,)  # each rank's number of batches
    policy: dict = field(default_factory=dict)
    has_explicit_strategy: bool = True  # if `False`, `policy` describes the default behaviour
    averaging: dict | None = None
    checkpoints: dict | None = None
    faults: dict = field(default_factory=dict)  # by rank and batch index, in every epoch
    short_batches: tuple = ()  # (rank, batch index) of batches with an unreadable last sample
    outage: tuple | None = None  # (rank, first failing read, number of failing reads)
    validation_faults: dict | None = None  # `None` if there is no validation
    corrupt_weights_after: tuple | None = None  # the epoch and batch index after which a weight becomes NaN
    interruptions: dict = field(default_factory=dict)  # (epoch, batch index) to (interruption kind, rank)


def draw_scenario(seed):
    rng = random.Random(seed)
    scenario = Scenario(
        seed,
        loop=rng.choice(["automatic", "automatic", "manual", "fabric"]),
        world_size=rng.choice([1, 1, 2, 2, 3]),
        epoch_count=rng.randint(1, 2),
        window_size=rng.randint(1, 3),
        no_sync=rng.random() < 0.6,
        clip_threshold=rng.choice([None, 0.4]),
        optimizer=rng.choice(["sgd", "adam"]),
        ddp=rng.choice([{}, {}, {"find_unused_parameters": True}, {"gradient_as_bucket_view": True}]),
    )
    scenario.is_weighted = scenario.loop != "manual" and rng.random() < 0.5
    for draw_component in (_draw_policy, _draw_data, _draw_state, _draw_callbacks, _draw_faults, _draw_bad_samples):
        draw_component(rng, scenario)
    _draw_interruptions(rng, scenario)
    _draw_default_strategy(rng, scenario)
    _draw_worker_processes(rng, scenario)
    return scenario


def _draw_policy(rng, scenario):
    options = {"max_consecutive_skips": (0.1, 2), "max_invalid_fraction": (0.1, 0.02)}
    if scenario.loop != "fabric":
        options["evaluation"] = (0.3, True)
    if scenario.loop == "automatic":
        options.update(catch=(0.7, (OSError,)), uneven_inputs=(0.4, "pad"))
    scenario.policy = {name: value for name, (probability, value) in options.items() if rng.random() < probability}
    scenario.policy["strategy"] = rng.choices(["never_skip", "skip_if_any", "raise"], [12, 7, 1])[0]


def _draw_data(rng, scenario):
    max_length = rng.randint(2, 7)
    is_uneven = "uneven_inputs" in scenario.policy
    lengths = [
        max_length,
        *(rng.randint(0, max_length) if is_uneven else max_length for _ in range(scenario.world_size - 1)),
    ]
    rng.shuffle(lengths)
    scenario.lengths = tuple(lengths)
    scenario.loader = rng.choice(["map", "map", "iterator", "generator", "sized_generator"])
    scenario.worker_count = int(rng.random() < 0.03)


def _draw_state(rng, scenario):
    probabilities = {"batch_norm": 0.5, "instance_norm": 0.2, "codebook": 0.4, "queue": 0.4, "large_queue": 0.04}
    if scenario.world_size > 1 and len(set(scenario.lengths)) == 1:
        probabilities["shared_codebook"] = 0.2
    layers = [name for name, probability in probabilities.items() if rng.random() < probability]
    rng.shuffle(layers)
    scenario.layers = tuple(layers)
    if scenario.loop != "fabric":  # Fabric does not roll back metrics
        scenario.metrics = tuple(name for name in ("error", "outputs", "running") if rng.random() < 0.4)


def _draw_callbacks(rng, scenario):
    if scenario.loop != "fabric" and rng.random() < 0.3:
        scenario.averaging = {"decay": rng.choice([None, 0.7]), "use_buffers": rng.random() < 0.5}
    if rng.random() < 0.6:
        scenario.checkpoints = {
            "every_n_train_steps": rng.choice([None, 1, 2]),
            "save_top_k": rng.choice([1, -1]),
            "save_last": rng.random() < 0.5,
            "save_on_exception": rng.random() < 0.3,
        }


def _draw_faults(rng, scenario):
    fault_kinds = ["nan_input"] * 4 + ["none", *AFTER_FORWARD]
    if scenario.loop != "manual":
        fault_kinds.append("none_batch")
    if not scenario.is_weighted:
        fault_kinds.remove("zero_weight")
    if "catch" in scenario.policy:
        fault_kinds += [*EXCEPTIONS, "unreadable", "unreadable"]
    if "shared_codebook" in scenario.layers:  # every rank has to reach its collective
        fault_kinds = [kind for kind in fault_kinds if kind not in WITHOUT_FORWARD]
    positions = [(rank, index) for rank, length in enumerate(scenario.lengths) for index in range(length)]
    count = rng.randint(1, max(1, len(positions) // rng.choice([1, 2, 3])))
    scenario.faults = {position: rng.choice(fault_kinds) for position in sorted(rng.sample(positions, count))}

    if "evaluation" in scenario.policy:
        fault_kinds = ["nan_input", "none_batch", *(["unreadable", "raises"] if "catch" in scenario.policy else [])]
        positions = [(rank, index) for rank in range(scenario.world_size) for index in range(VALIDATION_BATCHES)]
        scenario.validation_faults = {position: rng.choice(fault_kinds) for position in positions if rng.random() < 0.3}
    if scenario.checkpoints and rng.random() < 0.2:
        window_ends = range(scenario.window_size - 1, max(scenario.lengths), scenario.window_size)
        scenario.corrupt_weights_after = (
            (rng.randrange(scenario.epoch_count), rng.choice(window_ends)) if window_ends else None
        )


def _draw_bad_samples(rng, scenario):
    """Draws `bad_samples`, under which unreadable samples replace the unreadable and missing batches."""
    has_other_counts = not {"evaluation", "max_invalid_fraction"}.isdisjoint(scenario.policy)
    if scenario.loader != "map" or has_other_counts or rng.random() < 0.4:
        return
    mode = rng.choice(["drop", "replace"]) if scenario.loop == "automatic" else "replace"
    scenario.policy["bad_samples"] = mode
    scenario.loader = "samples"
    scenario.faults = {
        position: kind for position, kind in scenario.faults.items() if kind not in ("unreadable", "none_batch")
    }
    positions = [(rank, index) for rank, length in enumerate(scenario.lengths) for index in range(length)]
    scenario.short_batches = tuple(position for position in positions if rng.random() < 0.3)
    if rng.random() < 0.4:
        scenario.outage = (rng.randrange(scenario.world_size), rng.randint(6, 15), rng.randint(1, 8))


def _draw_interruptions(rng, scenario):
    """Draws interruptions if a checkpoint can hold the full state, which excludes streams and outages."""
    is_resumable = scenario.loop != "fabric" and scenario.loader in ("map", "samples")
    if not is_resumable or scenario.outage or scenario.corrupt_weights_after or rng.random() < 0.3:
        return
    # neither the metrics' states nor the queues are saved
    scenario.metrics = ()
    scenario.layers = tuple(name for name in scenario.layers if "queue" not in name)
    # Only rank 0's buffers are saved.
    if scenario.world_size > 1 and (scenario.loop == "manual" or scenario.averaging):
        scenario.layers = ()
    if scenario.averaging and scenario.checkpoints:  # these can save after `on_train_end`, which applies the average
        scenario.checkpoints.update(save_last=False, save_on_exception=False)
    max_length = max(scenario.lengths)
    for _ in range(rng.randint(1, 3)):
        epoch = rng.randrange(scenario.epoch_count)
        index = rng.randrange(max_length)
        is_save_allowed = (index + 1) % scenario.window_size == 0 and index + 1 < max_length
        interruption_kind = "kill" if is_save_allowed and rng.random() < 0.5 else "sigterm"
        scenario.interruptions[epoch, index] = interruption_kind, rng.randrange(scenario.world_size)


def _draw_default_strategy(rng, scenario):
    """May unset the strategy, and then keeps only faults that upstream gives no defined meaning."""
    if scenario.loop == "fabric" or rng.random() < 0.75:
        return
    scenario.has_explicit_strategy = False
    scenario.policy = {"strategy": "skip_if_any"}
    scenario.is_weighted = False
    scenario.lengths = (max(scenario.lengths),) * scenario.world_size
    scenario.loader = "map"
    scenario.short_batches = ()
    scenario.outage = None
    scenario.validation_faults = None
    scenario.corrupt_weights_after = None
    fault_kinds = ["nan_input", "nan_loss", "inf_loss", "nan_gradient"]
    if scenario.loop == "automatic" and scenario.world_size > 1 and "shared_codebook" not in scenario.layers:
        fault_kinds += ["none", "none_batch", "none_after_forward"]
    scenario.faults = {
        position: kind if kind in fault_kinds else rng.choice(fault_kinds) for position, kind in scenario.faults.items()
    }


def _draw_worker_processes(rng, scenario):
    """Draws the workers' start method, and whether a `SIGTERM` also reaches them."""
    signal_positions = [
        position
        for position, (interruption_kind, _) in scenario.interruptions.items()
        if interruption_kind == "sigterm"
    ]
    if signal_positions and rng.random() < 0.1:
        scenario.worker_count = 1
    if not scenario.worker_count:
        return
    scenario.start_method = rng.choices(["fork", "forkserver", "spawn"], [3, 2, 1])[0]
    for position in signal_positions:
        _, rank = scenario.interruptions[position]
        scenario.interruptions[position] = rng.choice(["sigterm", "sigterm_group", "sigterm_all"]), rank
