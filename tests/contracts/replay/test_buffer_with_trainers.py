import numpy as np
import pytest
import torch
from replay_batches import contents, reloaded
from tensordict import NonTensorData, NonTensorStack, TensorDict, tensorclass

from batchpact.contracts import ContractError, ragged
from batchpact.contracts.replay import PrioritizedBuffer


def round_trip(*batches):
    buffer = PrioritizedBuffer(8)
    for batch in batches:
        buffer.add(batch)
    return reloaded(buffer, PrioritizedBuffer(8))


def tensor_dict(*rows):
    batch = TensorDict(
        {"x": torch.tensor(rows), "next": {"x": torch.tensor(rows) + 1}}, [len(rows)], device="cpu"
    )
    batch["position_ids"] = ragged.pack([torch.full((4, row), row) for row in rows], dim=2)
    batch["prompt"] = NonTensorStack(*(NonTensorData([{"content": str(row)}]) for row in rows))
    batch["temperature"] = NonTensorData(0.7, batch_size=[len(rows)])
    return batch


@pytest.mark.tensordict
def test_tensor_dicts():
    batch, _ = round_trip(tensor_dict(1, 2), tensor_dict(3)).sample(3)
    assert contents(batch) == contents(tensor_dict(1, 2, 3)) and batch.device == torch.device("cpu")
    assert [type(batch.get(key)) for key in ("prompt", "temperature")] == [NonTensorStack, NonTensorData]


@tensorclass
class Step:
    reward: torch.Tensor
    value: torch.Tensor | None = None


@pytest.mark.tensordict
def test_tensor_classes():
    batch, _ = round_trip(Step(torch.ones(2), batch_size=[2]), Step(torch.zeros(1), batch_size=[1])).sample(3)
    assert (type(batch), batch.reward.tolist(), batch.value) == (Step, [1, 1, 0], None)


def data_proto(scores, **meta_info):
    from verl import DataProto

    columns = {"score": np.array(scores), "extra": np.array([{"score": str(score)} for score in scores])}
    tensors = TensorDict({"x": torch.ones(len(scores), 2)}, [len(scores)])
    return DataProto(tensors, columns, {"temperature": 0.7, **meta_info})


def test_data_protos_widen_only_where_no_value_changes():
    buffer = round_trip(data_proto([1, 2], metrics={"loss": 1.0}), data_proto([0.5], metrics={"kl": 2.0}))
    buffer.add(data_proto([True]))
    expected = data_proto([1, 2, 0.5, True], metrics=None)
    assert contents(buffer.sample(4)[0]) == contents(expected)

    for stored, new in (([2**60 + 1], [0.5]), ([0.5], [2**60 + 1])):
        buffer = PrioritizedBuffer(8)
        buffer.add(data_proto([1]))
        buffer.add(data_proto(stored))
        with pytest.raises(ContractError, match="would round"):
            buffer.add(data_proto(new))
        assert buffer.sample(2)[0].non_tensor_batch["score"].tolist() == [1, *stored]
