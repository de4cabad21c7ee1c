#!/bin/sh
# Run the tests that use a GPU, then the GPU benchmarks. batchpact need not be installed.
#
#   benchmarks/on_gpu.sh           needs torch, numpy, triton, jaxtyping, beartype and pytest
#   benchmarks/on_gpu.sh --list    lists the tests, and needs no GPU
#
# PYTHON names the interpreter. With tensordict installed, `concat` is also raced against its cat.
set -eu

repo=$(cd "$(dirname "$0")/.." && pwd -P)
if [ -z "${PYTHON:-}" ]; then
    PYTHON=python3
    [ ! -x "$repo/.venv/bin/python" ] || PYTHON=$repo/.venv/bin/python
fi
case $PYTHON in /*) ;; */*) PYTHON=$PWD/$PYTHON ;; esac
cd "$repo"

link=$(mktemp -d)
trap 'rm -r "$link"' EXIT
ln -s "$repo" "$link/batchpact"
export PYTHONPATH="$link${PYTHONPATH:+:$PYTHONPATH}" PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
unset BATCHPACT_BACKEND BATCHPACT_MODE TRITON_INTERPRET

# Where there is a GPU, the tests marked triton run on it.
tests() {
    "$PYTHON" -m pytest -q -m "gpu or triton" "$@" \
        tests/triton_kernels/copies/test_gpu.py \
        tests/triton_kernels/copies/test_jobs.py \
        tests/triton_kernels/sum_tree/test_triton_kernels.py \
        tests/contracts/ragged/test_operations.py \
        tests/contracts/ragged/test_repack.py \
        tests/contracts/replay/test_buffer.py \
        tests/contracts/replay/test_draws.py \
        tests/contracts/replay/test_on_a_gpu.py \
        tests/contracts/replay/test_refusals.py \
        tests/contracts/replay/test_sampler_state.py \
        tests/contracts/batch/test_concat.py \
        tests/contracts/batch/test_split_and_select.py \
        tests/contracts/checking/test_batches.py \
        tests/contracts/distributed/test_devices.py
}

case $* in
"") ;;
--list) tests --collect-only; exit ;;
*) echo "usage: $0 [--list]" >&2; exit 2 ;;
esac

"$PYTHON" - <<'END' || exit 2
import importlib.util
import sys

needed = ("torch", "numpy", "triton", "jaxtyping", "beartype", "pytest")
if missing := [name for name in needed if not importlib.util.find_spec(name)]:
    sys.exit(f"on_gpu.sh: {sys.executable} lacks {', '.join(missing)}")

import torch
import triton

if not torch.cuda.is_available():
    sys.exit(f"on_gpu.sh: torch {torch.__version__} sees no GPU, so nothing was run")
gpus = ", ".join(map(torch.cuda.get_device_name, range(torch.cuda.device_count())))
print(f"{gpus}; torch {torch.__version__}, triton {triton.__version__}")
END

# The benchmarks verify their own outputs, so they are worth running after a failed test too.
status=0
tests || status=1
"$PYTHON" benchmarks/run.py gpu_copies gpu_replay || status=1
exit $status
