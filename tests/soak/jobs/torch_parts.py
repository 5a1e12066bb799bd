"""What the jobs with a State have in common if they use PyTorch."""

import torch
from torch import nn

from jobs import stateful


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(
            nn.Linear(stateful.INPUTS, stateful.WIDTH),
            nn.Dropout(0.3),
            nn.Linear(stateful.WIDTH, stateful.WIDTH),
            nn.Tanh(),
            nn.Linear(stateful.WIDTH, 1),
        )

    def forward(self, x, labels):
        return {"loss": nn.functional.mse_loss(self.layers(x), labels)}


def optimizer_and_scheduler(network):
    optimizer = torch.optim.AdamW(network.parameters(), 1e-3)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)


def loader(**options):
    return torch.utils.data.DataLoader(
        stateful.Samples(), stateful.BATCH, num_workers=stateful.LOADER_WORKERS, **options
    )


def end_step(step, network):
    return stateful.end_step(step, (each.detach().numpy() for each in network.parameters()))
