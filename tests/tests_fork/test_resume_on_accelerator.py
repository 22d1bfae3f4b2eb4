import torch

from tests_fork.simulated import NAME
from tests_fork.simulated.ranks import run_on_device
from tests_pytorch.helpers.resuming import Job, StochasticModel


class DeviceRngModel(StochasticModel):
    def setup(self, stage):
        """Gives the simulated device a generator of its own, as a real one has."""
        self.generator = torch.Generator().manual_seed(torch.initial_seed())
        backend = getattr(torch, NAME)
        backend.get_rng_state = lambda device: self.generator.get_state()
        backend.set_rng_state = lambda state, device: self.generator.set_state(state)

    def training_step(self, batch):
        assert self.device.type == NAME
        return self.compute_loss(batch) * torch.rand((), generator=self.generator).item()


def test_resume_restores_device_rng_state_of_each_rank(tmp_path):
    Job(tmp_path, module=DeviceRngModel, world_size=2, launch=run_on_device).assert_resumes(numbers=[3])
