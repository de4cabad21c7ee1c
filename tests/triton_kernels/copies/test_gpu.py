"""What only a GPU can show. The other tests of this folder run on one too, where there is one."""

import numpy as np
import pytest
import torch
from launches import triton_launches

from batchpact.cli.main import main
from batchpact.contracts import ragged
from batchpact.triton_kernels.copies import Concat, Pad, Take, run

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _force_triton(monkeypatch):
    monkeypatch.setenv("BATCHPACT_BACKEND", "triton")


def packed_on(device):
    rows = [torch.randn(4, length, device=device) for length in (1000, 0, 37, 4099)]
    return rows, ragged.pack(rows, dim=2)


def test_more_than_2_to_the_31_elements():
    size = 2**31 + 4099
    if torch.cuda.mem_get_info()[0] < 4 * size:
        pytest.skip("needs 9 GB of free GPU memory")
    x = torch.arange(251, dtype=torch.uint8, device="cuda").repeat(size // 251 + 1)[:size]
    [out] = run([Take(x, np.array([3, 0]), np.array([size - 3, 3]))])
    assert torch.equal(out[:-3], x[3:])
    assert torch.equal(out[-3:], x[:3])
    del out
    [out] = run([Concat([x, x[:5]])])
    assert torch.equal(out[:size], x)
    assert torch.equal(out[size:], x[:5])
    del out
    [out] = run([Pad(x[:5], np.array([5]), 0, size, 7, "left")])
    assert torch.equal(out[0, -5:], x[:5])
    assert [int(extreme) for extreme in out[0, :-5].aminmax()] == [7, 7]


def test_a_copy_is_ordered_on_the_current_stream():
    x = torch.zeros(1 << 20, device="cuda")
    job = Take(x, np.array([7, 0]), np.array([1000, 1000]))
    run([job])
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        # On any other stream the copy would run during this sleep, and see zeros.
        torch.cuda._sleep(200_000_000)
        x.fill_(1)
        [out] = run([job])
    stream.synchronize()
    assert out.eq(1).all()


def test_a_device_other_than_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with torch.cuda.device(0), triton_launches() as launches:
        rows, packed = packed_on("cuda:1")
        out = ragged.select(packed, [3, 0])
        assert torch.cuda.current_device() == 0
    assert launches == ["_copy_segments_kernel", "_survey_kernel", "_take_runs_kernel"]
    assert out.device == torch.device("cuda:1")
    assert torch.equal(out.values(), torch.cat([rows[3], rows[0]], 1))


def test_tables_survive_while_their_launches_wait_in_the_queue():
    x = torch.arange(1000, device="cuda")
    jobs = [Take(x, np.array([start, 0]), np.array([3, 1])) for start in range(200)]
    run(jobs[:1])
    torch.cuda._sleep(200_000_000)
    outputs = [run([job])[0] for job in jobs]
    assert torch.stack(outputs).tolist() == [[start, start + 1, start + 2, 0] for start in range(200)]


def test_a_cuda_graph_replays_a_concat_and_refuses_a_gather():
    x = torch.zeros(4, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        [out] = run([Concat([x, x])])
        with pytest.raises(RuntimeError, match="outside the capture"):
            run([Take(x, np.array([1, 0]))])
    x.fill_(3)
    graph.replay()
    assert out.tolist() == [3] * 8


def test_doctor_finds_every_kernel_sound(monkeypatch, capsys):
    monkeypatch.delenv("BATCHPACT_BACKEND")
    assert main(["doctor"]) == 0
    assert ": triton backend" in capsys.readouterr().out
