"""Data-parallel training on scikit-learn's digits, with buckets reduced during the backward pass.

pip install torch scikit-learn
aiocoll run -n 2 examples/data_parallel.py --epochs 10
"""

import argparse
import asyncio
import sys
from collections.abc import Iterator

import torch
from sklearn.datasets import load_digits
from torch import nn

import aiocoll
from aiocoll.pipeline import FusionPlan

BATCH = 120  # over all ranks
TRAINING_ROWS = 1440


def digits() -> tuple[torch.Tensor, torch.Tensor]:
    images, labels = load_digits(return_X_y=True)
    return torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)


def network() -> nn.Module:
    return nn.Sequential(
        nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 128), nn.Tanh(), nn.Linear(128, 10)
    )


def optimizer_for(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def batches(epoch: int, rank: int, size: int) -> Iterator[torch.Tensor]:
    """Yield the rows of this rank's part of each batch."""
    order = torch.randperm(TRAINING_ROWS, generator=torch.Generator().manual_seed(epoch))
    for batch in order.split(BATCH):
        yield batch[rank::size]


async def train(comm: aiocoll.Communicator, model: nn.Module, epochs: int) -> None:
    device = "cpu" if comm.device is None or not torch.cuda.is_available() else comm.device
    images, labels = (each.to(device) for each in digits())
    parameters, optimizer = list(model.to(device).parameters()), optimizer_for(model)

    # The network is tiny, so the buckets are too: the default would put all of it in one.
    async with FusionPlan(comm, parameters, op="avg", bucket_bytes=96 * 1024) as plan:
        await plan.broadcast(parameters)
        hooks = [
            parameter.register_post_accumulate_grad_hook(lambda p, i=index: plan.add(i, p.grad))
            for index, parameter in enumerate(parameters)
        ]
        for epoch in range(epochs):
            for rows in batches(epoch, comm.rank, comm.size):
                optimizer.zero_grad()
                # The last layers' buckets travel while the first layers' gradients are computed.
                nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
                await plan.finish()
                optimizer.step()
            if comm.rank == 0:
                with torch.no_grad():
                    right = model(images[TRAINING_ROWS:]).argmax(1) == labels[TRAINING_ROWS:]
                print(f"epoch {epoch + 1}: {right.float().mean():.1%} of held-out digits right")
        for hook in hooks:
            hook.remove()


async def main(epochs: int) -> None:
    async with aiocoll.connect() as comm:
        if BATCH % comm.size:
            raise ValueError(f"a batch of {BATCH} does not divide among {comm.size} ranks")
        await train(comm, network(), epochs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=10)
    try:
        asyncio.run(main(parser.parse_args().epochs))
    except (aiocoll.AiocollError, ValueError) as error:
        sys.exit(f"error: {error}")
