import math

import pytest
import torch
from launches import triton_launches
from replay_batches import contents, reloaded
from replay_model import history, plain

from batchpact.contracts import ContractError, Ragged
from batchpact.contracts.replay import PrioritizedBuffer, PrioritizedSampler

pytestmark = pytest.mark.gpu


@pytest.fixture
def gpu():
    """Not the current device, where there are two."""
    return torch.device("cuda", torch.cuda.device_count() - 1)


@pytest.mark.parametrize("name", ["triton", "torch"])
@pytest.mark.parametrize(("capacity", "batch_size"), [(1, 1), (7, 50_000), (100_003, 4096)])
def test_a_gpu_gives_the_bits_of_the_cpu(monkeypatch, gpu, name, capacity, batch_size):
    expected = history(PrioritizedSampler(capacity, seed=2**64 - 1), rounds=4, batch_size=batch_size)
    monkeypatch.setenv("BATCHPACT_BACKEND", name)
    sampler = PrioritizedSampler(capacity, seed=2**64 - 1, device=gpu)
    with triton_launches() as launches:
        assert history(sampler, rounds=4, batch_size=batch_size) == expected
    assert bool(launches) == (name == "triton")


@pytest.mark.parametrize("capacity", [3, 1000, 2**24])
def test_duplicates_and_shared_parents_do_not_race_on_a_side_stream(gpu, capacity):
    generator = torch.Generator().manual_seed(0)
    on_cpu = PrioritizedSampler(capacity)
    with torch.cuda.stream(torch.cuda.Stream(gpu)):
        on_gpu = PrioritizedSampler(capacity, device=gpu)
        on_cpu.add(capacity)
        on_gpu.add(capacity)
        for _ in range(20):
            indices = torch.randint(capacity, (2**18,), generator=generator)
            priorities = 10 ** torch.empty(2**18).uniform_(-8, 5.9, generator=generator)
            on_cpu.update(indices, priorities)
            on_gpu.update(indices.to(gpu, torch.int32), priorities.to(gpu).repeat_interleave(2)[::2])
            assert torch.equal(on_gpu._tree.nodes.cpu(), on_cpu._tree.nodes)
        assert plain(on_gpu.sample(5000)) == plain(on_cpu.sample(5000))


def test_one_bad_entry_in_the_last_program_stops_every_write(gpu):
    sampler = PrioritizedSampler(2**20, device=gpu)
    indices = sampler.add(2**20)
    before, priorities = sampler._tree.nodes.clone(), torch.full((2**20,), 5.0, device=gpu)
    priorities[-1] = math.nan
    with pytest.raises(ContractError, match=rf"priorities\[{2**20 - 1}\]: is NaN"):
        sampler.update(indices, priorities)
    assert torch.equal(sampler._tree.nodes, before)


def test_sampling_does_not_wait_for_the_gpu(gpu):
    sampler = PrioritizedSampler(1000, device=gpu)
    sampler.add(1000)
    sampler.sample(64)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert sampler.sample(64).indices.device == gpu
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_cuda_graph_cannot_freeze_a_draw():
    sampler = PrioritizedSampler(10, device="cuda")
    slots = sampler.add(10)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        slots.add_(1)  # torch warns of an empty graph
        with pytest.raises(RuntimeError, match="outside the capture"):
            sampler.sample(4)


def test_a_state_moves_between_devices(gpu):
    on_cpu, on_gpu = PrioritizedSampler(500), PrioritizedSampler(500, device=gpu)
    for source, target in ((on_cpu, on_gpu), (on_gpu, on_cpu)):
        history(source, rounds=2, batch_size=64)
        state = source.state_dict()
        target.load_state_dict({**state, "masses": state["masses"].to(gpu)})
        assert history(target, rounds=2, batch_size=64) == history(source, rounds=2, batch_size=64)


def test_a_buffers_rows_follow_its_state_to_another_device(gpu):
    fields, rows = {"tokens": Ragged(1)}, torch.arange(12.0, device=gpu).view(4, 3)
    on_gpu = PrioritizedBuffer(6, fields=fields, device=gpu)
    for _ in range(2):
        on_gpu.add({"x": rows, "tokens": rows, "on_host": rows.cpu()}, [1, 2, 3, 4])
    on_cpu = reloaded(on_gpu, PrioritizedBuffer(6, fields=fields))
    back = reloaded(on_gpu, PrioritizedBuffer(6, fields=fields, device=gpu))
    batches = [buffer.sample(5)[0] for buffer in (on_gpu, on_cpu, back)]
    assert contents(batches[0]) == contents(batches[1]) == contents(batches[2])
    assert [[value.is_cuda for value in batch.values()] for batch in batches] == [
        [True, True, False],
        [False, False, False],
        [True, True, False],
    ]


def test_single_rows_and_a_streamed_checkpoint(gpu, tmp_path):
    pytest.importorskip("safetensors")
    on_gpu, on_cpu = PrioritizedBuffer(3, device=gpu, default_priority="largest_stored"), PrioritizedBuffer(3)
    for n in range(5):
        on_gpu.add_row({"x": torch.full((2,), n, device=gpu), "reward": torch.tensor(0.5, device=gpu)})
    on_gpu.add_row({"x": [5, 5], "reward": 1}, priority=2)
    on_gpu.save(tmp_path)
    on_cpu.load(tmp_path)
    on_gpu.load(tmp_path)
    ours, theirs = (buffer.sample(8, shuffle=True) for buffer in (on_gpu, on_cpu))
    assert ours[0]["x"].device == gpu and contents(ours) == contents(theirs)
