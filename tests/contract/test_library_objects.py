"""The objects of PyTorch, transformers and pydantic arrive whole."""

import collections
import pathlib
import sys

import numpy as np
import pytest

from tests.contract.checks import assert_equal
from tests.contract.objects import having, looped_back
from tests.contract.test_library_arrays import needs, own_ranks  # noqa: F401


async def send_pytorchs_objects(comm):
    if comm.rank == 1:
        assert "torch" not in sys.modules
        size = await comm.broadcast_object(None)
        assert_equal(type(size), sys.modules["torch"].Size)
    import torch

    if comm.rank == 0:
        await comm.broadcast_object(torch.Size([1]))
    for length in (3, 30_000):
        tied = having(torch.nn.Parameter(torch.arange(float(length))), tensor_parallel=True)
        frozen = torch.nn.Parameter(torch.ones(length, 2).T, requires_grad=False)
        plain = having(torch.ones(length, dtype=torch.bfloat16), scale=0.5)
        arrived = await comm.broadcast_object([tied, tied, frozen, plain])
        assert arrived[0] is arrived[1]
        for got, sent in zip(arrived[1:], (tied, frozen, plain), strict=True):
            torch.testing.assert_close(got, sent, rtol=0, atol=0)
            assert_equal(*[(type(x), x.requires_grad, vars(x)) for x in (got, sent)])
    state = {"milestones": collections.Counter([3, 3, 9]), "folder": pathlib.Path("/a")}
    for value in [torch.Size([2, np.int64(3)]), torch.bfloat16, torch.device("cuda:1"), state]:
        arrived = await comm.broadcast_object(value)
        assert_equal((type(arrived), arrived), (type(value), value))


@pytest.mark.slow
@needs("torch")
def test_pytorchs_objects_arrive_whole(own_ranks):  # noqa: F811
    if own_ranks.backend == "gloo":
        pytest.skip("its ranks have imported PyTorch already")
    own_ranks.run(send_pytorchs_objects, 2)


async def send_transformers_objects(comm):
    import pydantic
    import tokenizers
    import torch
    import transformers
    from transformers.modeling_outputs import CausalLMOutput

    config = transformers.LlamaConfig(hidden_size=64, dtype=torch.float16, custom=[1])
    for value in (config, transformers.GenerationConfig(top_k=3, do_sample=True)):
        arrived = await looped_back(comm, value)
        assert_equal((type(arrived), vars(arrived)), (type(value), vars(value)))

    output = await looped_back(comm, CausalLMOutput(logits=torch.ones(2)))
    assert list(output) == ["logits"] and output.logits is output["logits"] and output.loss is None

    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, "a"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenize = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)
    batch = await looped_back(comm, tokenize(["b a", "a a"], return_tensors="pt"))
    assert_equal((batch.input_ids.tolist(), batch.tokens(0)), ([[1, 0], [0, 0]], ["b", "a"]))

    global Request

    class Request(pydantic.BaseModel, extra="allow"):
        prompt: str
        limit: int = 16
        _seen: int = pydantic.PrivateAttr(0)

    request = having(Request(prompt="a", more=(1,)), _seen=2)
    arrived = await looped_back(comm, request)
    assert_equal((arrived, arrived.model_fields_set), (request, {"prompt", "more"}))
    assert_equal((arrived._seen, arrived.more), (2, (1,)))


@pytest.mark.slow
@needs("transformers")
@needs("pydantic")
def test_transformers_and_pydantics_objects_arrive_whole(own_ranks):  # noqa: F811
    if own_ranks.backend != "shm":
        pytest.skip("no backend sees what an object holds")
    own_ranks.run(send_transformers_objects, 1)
