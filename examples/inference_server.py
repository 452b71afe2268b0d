"""Serves a tensor-parallel model behind OpenAI's /v1/completions.

pip install '.[examples]' fastapi uvicorn
aiocoll run -n 2 examples/inference_server.py --port 8000
curl localhost:8000/v1/completions --json '{"prompt": "Once upon a time", "stream": true}'
"""

import argparse
import asyncio
import json
import secrets
import signal
import time
from contextlib import aclosing
from typing import Annotated, Literal

import uvicorn
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, StreamingResponse
from gpt2 import DEFAULT_MODEL, GPT2, fetch
from pydantic import BaseModel, Field, model_validator

import aiocoll
from aiocoll.serving import Service

Stop = Annotated[str, Field(min_length=1, max_length=256)]


class Completion(BaseModel, extra="forbid"):  # a field that we would ignore is refused
    prompt: str = Field(max_length=2**16)
    model: str | None = None
    max_tokens: int = Field(16, ge=1)
    temperature: float = Field(0, ge=0, le=2)
    seed: int | None = Field(None, ge=0)
    stop: Stop | Annotated[list[Stop], Field(max_length=4)] | None = None
    stream: bool = False
    n: Literal[1] = 1
    top_p: Literal[1] = 1
    user: str | None = None

    @model_validator(mode="before")
    @classmethod
    def null_means_default(cls, body):
        return {k: v for k, v in body.items() if v is not None} if isinstance(body, dict) else body


class EventStream(StreamingResponse):
    media_type = "text/event-stream"

    async def __call__(self, *args):
        # When a client hangs up, Starlette drops the iterator. Closing it stops all ranks at once.
        async with aclosing(self.body_iterator):
            await super().__call__(*args)


def error(message: object) -> dict:
    return {"error": {"message": str(message)}}


def make_app(name: str, model: GPT2, generation: Service, ping: Service) -> FastAPI:
    app = FastAPI()

    @app.exception_handler(RequestValidationError)
    async def invalid(_: Request, failure: RequestValidationError):
        problems = [f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in failure.errors()]
        return JSONResponse(error("; ".join(problems)), 400)

    @app.exception_handler(aiocoll.AiocollError)
    async def unavailable(_: Request, failure: aiocoll.AiocollError):
        return JSONResponse(error(str(failure).partition("\n")[0]), 503)

    @app.get("/health")
    async def health():
        return {"ranks": await ping.call(), "in_flight": generation.in_flight}

    async def pieces(body: Completion, prompt: list[int]):
        """Yield new text, the number of tokens so far and, at last, the reason for finishing."""
        stops = [body.stop] if isinstance(body.stop, str) else body.stop or []
        seed = secrets.randbits(63) if body.seed is None else body.seed
        tokens, text, sent = [], "", 0
        stream = generation.stream(prompt, body.max_tokens, body.temperature, seed)
        async with aclosing(stream):
            async for token in stream:
                tokens.append(token)
                text = model.tokenizer.decode(tokens)
                if found := [text.index(stop) for stop in stops if stop in text]:
                    yield text[sent : min(found)], len(tokens), "stop"
                    return
                # Hold back what may be the start of a character, or of a stop string.
                settled = len(text.rstrip("\ufffd")) - max(map(len, stops), default=1) + 1
                yield text[sent : max(sent, settled)], len(tokens), None
                sent = max(sent, settled)
        yield text[sent:], len(tokens), "length" if len(tokens) == body.max_tokens else "stop"

    @app.post("/v1/completions")
    async def complete(body: Completion, request: Request):
        if body.model not in (None, name, name.rpartition("/")[2]):
            return JSONResponse(error(f"the model here is {name}, not {body.model!r}"), 404)
        try:
            prompt = await asyncio.to_thread(model.encode, body.prompt, body.max_tokens)
        except ValueError as failure:
            return JSONResponse(error(failure), 400)
        head = {"id": f"cmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": name}

        def reply(text: str, reason: str | None) -> dict:
            choice = {"index": 0, "text": text, "logprobs": None, "finish_reason": reason}
            return head | {"object": "text_completion", "choices": [choice]}

        async def events():
            try:
                async with aclosing(pieces(body, prompt)) as stream:
                    async for text, _, reason in stream:
                        yield f"data: {json.dumps(reply(text, reason))}\n\n"
                yield "data: [DONE]\n\n"
            except aiocoll.AiocollError as failure:
                yield f"data: {json.dumps(error(str(failure).splitlines()[0]))}\n\n"

        if body.stream:
            return EventStream(events())
        whole = ""
        async with aclosing(pieces(body, prompt)) as stream:
            async for text, count, reason in stream:
                whole += text
                if reason or await request.is_disconnected():
                    usage = {"prompt_tokens": len(prompt), "completion_tokens": count}
                    usage["total_tokens"] = len(prompt) + count
                    return reply(whole, reason) | {"usage": usage}

    return app


async def count_ranks(channel: aiocoll.Channel) -> int:
    await channel.barrier()
    return channel.size


async def main(options: argparse.Namespace) -> None:
    async with aiocoll.connect() as comm:
        model = GPT2(await fetch(comm, options.model), rank=comm.rank, size=comm.size)
        # Ctrl-C reaches all ranks. Only uvicorn should act on it, so that requests can finish.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        async with (
            Service(comm, model.generate, name="generation", max_in_flight=128) as generation,
            Service(comm, count_ranks, name="health") as ping,
        ):
            # The other ranks go straight to the end of this block, and serve until rank 0 does.
            if comm.rank == 0:
                app = make_app(options.model, model, generation, ping)
                await uvicorn.Server(uvicorn.Config(app, options.host, options.port)).serve()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a GPT-2 on the Hub, or a folder")
    asyncio.run(main(parser.parse_args()))
