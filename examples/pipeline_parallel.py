"""Greedy generation, with a model's layers divided among the ranks. Each prompt is a micro-batch.

pip install '.[examples]'
aiocoll run -n 2 examples/pipeline_parallel.py --tokens 20 "Once upon a time" "The sea was"
"""

import argparse
import asyncio
import sys
from collections import defaultdict

from anyio import BrokenResourceError
from anyio.to_thread import run_sync
from gpt2 import DEFAULT_MODEL, GPT2, Cache, fetch, share

import aiocoll
from aiocoll.pipeline import StageReceiver, StageSender

PROMPTS = ["The lighthouse keeper opened the door and", "In the morning,", "Scientists have found"]


async def first_stage(
    model: GPT2, prompts: list[str], most: int, inbox: StageReceiver, outbox: StageSender
) -> list[str]:
    """Keep every unfinished prompt somewhere in the pipeline, so that all stages have work."""
    sequences = [model.encode(prompt, most) for prompt in prompts]
    caches, written = [Cache() for _ in prompts], [[] for _ in prompts]

    async def launch(number: int, tokens: list[int], position: int) -> None:
        hidden = await run_sync(model.run, model.embed(tokens, position), caches[number])
        await outbox.send((number, hidden))

    for number, tokens in enumerate(sequences):
        await launch(number, tokens, 0)
    unfinished = len(prompts)
    while unfinished:
        number, token = await inbox.receive()
        position = len(sequences[number]) + len(written[number])
        if token != model.end_of_text:
            written[number].append(token)
        if token == model.end_of_text or len(written[number]) == most:
            unfinished -= 1
        else:
            await launch(number, [token], position)
    return [text + model.tokenizer.decode(new) for text, new in zip(prompts, written, strict=True)]


async def later_stage(model: GPT2, inbox: StageReceiver, outbox: StageSender) -> None:
    caches = defaultdict(Cache)
    async for number, hidden in inbox:
        result = await run_sync(model.run, hidden, caches[number])
        if model.layers.stop == model.depth:
            result = int((await run_sync(model.logits, result)).argmax())
        await outbox.send((number, result))


async def generate(
    comm: aiocoll.Communicator, name: str, prompts: list[str], most: int
) -> list[str] | None:
    """Return the texts on rank 0."""
    folder = await fetch(comm, name)
    depth = GPT2(folder, layers=range(0)).depth
    if not 2 <= comm.size <= depth:
        raise ValueError(
            f"{depth} layers make 2 to {depth} stages, but there are {comm.size} ranks"
        )
    model = GPT2(folder, layers=range(depth)[share(depth, comm.rank, comm.size)])

    # The ranks form a ring, which would jam if the way back could not hold a token for each prompt.
    queue = len(prompts) if comm.rank == comm.size - 1 else 2
    async with (
        StageSender(comm, (comm.rank + 1) % comm.size, depth=queue) as outbox,
        StageReceiver(comm, (comm.rank - 1) % comm.size) as inbox,
    ):
        if comm.rank == 0:
            return await first_stage(model, prompts, most, inbox, outbox)
        return await later_stage(model, inbox, outbox)


async def main(options: argparse.Namespace) -> None:
    async with aiocoll.connect() as comm:
        for text in await generate(comm, options.model, options.prompts, options.tokens) or []:
            print(text)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--tokens", type=int, default=8, help="how many to generate at most")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a GPT-2 on the Hub, or a folder")
    options = parser.parse_args()
    if options.tokens < 1:
        parser.error(f"--tokens is {options.tokens}, but must be 1 or more")
    try:
        asyncio.run(main(options))
    except (aiocoll.AiocollError, BrokenResourceError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")
