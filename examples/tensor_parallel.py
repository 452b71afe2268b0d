"""Greedy generation, with a model's attention heads and MLP columns divided among the ranks.

pip install '.[examples]'
aiocoll run -n 2 examples/tensor_parallel.py --prompt "Once upon a time" --tokens 20
"""

import argparse
import asyncio
import sys

from gpt2 import DEFAULT_MODEL, GPT2, fetch

import aiocoll


async def main(options: argparse.Namespace) -> None:
    async with aiocoll.connect() as comm:
        model = GPT2(await fetch(comm, options.model), rank=comm.rank, size=comm.size)
        prompt = model.encode(options.prompt, options.tokens)
        # GPT2.forward has the collectives: two all-reduces a layer, and an all-gather of logits.
        tokens = [token async for token in model.generate(comm, prompt, options.tokens)]
        if comm.rank == 0:
            print(options.prompt + model.tokenizer.decode(tokens))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--prompt", default="The lighthouse keeper opened the door and")
    parser.add_argument("--tokens", type=int, default=8, help="how many to generate at most")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a GPT-2 on the Hub, or a folder")
    options = parser.parse_args()
    if options.tokens < 0:
        parser.error(f"--tokens is {options.tokens}, but must be 0 or more")
    try:
        asyncio.run(main(options))
    except (aiocoll.AiocollError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")
