import pytest
import torch
from tensor_bits import bits

from batchpact.contracts import (
    Fill,
    Padded,
    Ragged,
    Reduced,
    Shared,
    check,
    collate,
    concat,
    fuse,
    pad_to_multiple,
    ragged,
    select,
    split,
    unfuse,
)
from batchpact.contracts.replay import PrioritizedBuffer

FIELDS = {
    "padded": Padded(1),
    "ragged": Ragged(1),
    "filled": Fill(1),
    "mean": Reduced("mean"),
    "same": Shared(),
}


def results(dtype):
    """Every tensor that any operation gives."""

    def numbers(*shape):
        return (torch.arange(torch.Size(shape).numel()) / 3).view(shape).to(dtype)

    def shard(width):
        jagged = ragged.pack([numbers(1, 2), numbers(width, 2)], dim=1)
        return {"plain": numbers(2, 3), "padded": numbers(2, width), "ragged": jagged, "same": numbers(5)}

    shards = [shard(2) | {"filled": numbers(2), "mean": numbers(2)}, shard(3) | {"mean": numbers(2)}]
    batch = check(concat(shards, fields=FIELDS), fields=FIELDS)
    buffer = PrioritizedBuffer(8, fields=FIELDS)
    buffer.add(batch)
    restored = PrioritizedBuffer(8, fields=FIELDS)
    restored.load_state_dict(buffer.state_dict())
    jagged = batch["ragged"]
    batches = [
        batch,
        select(batch, [3, 0], fields=FIELDS),
        *split(batch, 2, fields=FIELDS),
        pad_to_multiple(batch, 3, fields=FIELDS)[0],
        fuse(unfuse(batch, fields=FIELDS), fields=FIELDS),
        collate([{"plain": numbers(2), "ragged": numbers(n)} for n in (1, 2)], fields={"ragged": Ragged(1)}),
        restored.sample(3)[0],
    ]
    tensors = [
        *(value for each in batches for value in each.values() if value is not None),
        ragged.concat([jagged, jagged]),
        ragged.select(jagged, [3, 0]),
        *ragged.split(jagged, 2),
        ragged.from_padded(ragged.to_padded(jagged), torch.ones(4, 3), dim=1),
        ragged.repack(numbers(2, 2, 3), dim=2),
    ]
    return [(each.dtype, bits(each.values() if each.is_nested else each)) for each in tensors]


@pytest.mark.parametrize(
    ("dtype", "cast_to"),
    [(torch.float16, torch.bfloat16), (torch.bfloat16, torch.float16), (torch.float32, torch.bfloat16)],
    ids=str,
)
@pytest.mark.parametrize("forced", ["", "torch"])
def test_autocast_changes_no_result(dtype, cast_to, forced, monkeypatch):
    monkeypatch.setenv("BATCHPACT_BACKEND", forced)
    with torch.autocast("cpu", cast_to):
        found = results(dtype)
    assert found == results(dtype)
    assert {each for each, _ in found} == {dtype}


def test_gradients_flow_and_autocast_is_back_afterwards_even_on_an_error():
    half = torch.ones(2, 2, dtype=torch.float16, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        joined = concat([half, half])
        with pytest.raises(ValueError, match="dtype"):
            concat([half, half.bfloat16()])
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype is torch.bfloat16
    joined.sum().backward()
    assert half.grad.tolist() == [[2, 2], [2, 2]]


def test_a_compiled_function_under_autocast_joins_too():
    half = torch.ones(2, dtype=torch.float16)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.compile(lambda x: concat([x + 1, x]), backend="eager")(half).dtype is torch.float16
