"""The program's module in a loop written with Fabric."""

import sys

import torch
import torchmetrics

from tests_fork.fuzzer.program_spec import register_variant
from tests_pytorch.helpers.ranks import TIMEOUT


@register_variant(
    weight=4, claims="script", excludes="sharding wrapper precision backward manual teardown optimizer_step"
)
def use_fabric_loop(program, rng):
    window_size = rng.randint(1, 3)
    no_sync = rng.random() < 0.5
    should_clip = rng.random() < 0.5
    should_mask_gradients = rng.random() < 0.5
    should_train_scalar = rng.random() < 0.5
    clear_gradients = rng.choice([
        lambda model, optimizer: optimizer.zero_grad(),
        lambda model, optimizer: optimizer.zero_grad(set_to_none=False),
        lambda model, optimizer: [setattr(parameter, "grad", None) for parameter in model.parameters()],
    ])

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(
                torch.nn.Linear(4, 5), program.create_middle_layer(), torch.nn.Linear(5, 1)
            )
            self.register_buffer("centre", torch.zeros(4))

        def forward(self, batch):
            return self.layers(batch - self.centre).squeeze(1)

    def run_script():
        package = sys.modules["lightning.fabric"]
        trace = program.trace
        strategy = package.strategies.DDPStrategy(timeout=TIMEOUT, **program.ddp) if program.world_size > 1 else "auto"
        setting = {key: value for key, value in program.options.items() if key == "invalid_loss_strategy"}
        fabric = package.Fabric(accelerator="cpu", strategy=strategy, devices=program.world_size, **setting)
        fabric.launch()
        torch.manual_seed(program.seed)
        net = Net()
        scalar = torch.zeros((), requires_grad=True)
        # A multiple of a scalar that nothing updates would count as a placeholder loss.
        scalar_optimizer = torch.optim.SGD([scalar], lr=0.1)
        model, optimizer = fabric.setup(net, program.optimizer(list(net.parameters())))
        is_metric = "use_metric_as_loss" in program.variants
        criterion = torchmetrics.MeanSquaredError() if is_metric else torch.nn.MSELoss()
        for index, batch in enumerate(program.create_batches(fabric.global_rank, 6, program.get_batch_size), 1):
            with fabric.no_backward_sync(model, enabled=no_sync and index % window_size > 0):
                loss = criterion(model(batch), batch[:, 0].sin())
                fabric.backward(loss / window_size)
            for parameter in net.parameters() if should_mask_gradients else ():
                parameter.grad.view(-1)[::2] = 0
            if should_train_scalar:
                fabric.backward(-scalar * loss.detach())
                scalar_optimizer.step()
            if index % window_size == 0:
                if should_clip:
                    fabric.clip_gradients(model, optimizer, max_norm=0.1)
                optimizer.step()
                clear_gradients(model, optimizer)
            net.centre.lerp_(batch.mean(0), 0.3)
            trace.add("state", [loss, net.state_dict(), scalar.grad])

    program.script = run_script
