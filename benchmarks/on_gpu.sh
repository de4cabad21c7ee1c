#!/bin/sh
# Run all that needs a GPU, and sum it up. batchpact need not be installed. See docs/gpu.md.
#
#   benchmarks/on_gpu.sh           every step
#   benchmarks/on_gpu.sh STEP...   some of: doctor tests memcheck racecheck copies values replay
#   benchmarks/on_gpu.sh all X.py  every step, and then a script of yours, which can import batchpact
#   benchmarks/on_gpu.sh --list    lists the tests, and needs no GPU
#
# PYTHON names the interpreter.
set -eu

STEPS="doctor tests memcheck racecheck copies values replay"
DOCTOR="import sys; from batchpact.cli.main import main; sys.exit(main(['doctor']))"

repo=$(cd "$(dirname "$0")/.." && pwd -P)
if [ -z "${PYTHON:-}" ]; then
    PYTHON=python3
    [ ! -x "$repo/.venv/bin/python" ] || PYTHON=$repo/.venv/bin/python
fi
case $PYTHON in /*) ;; */*) PYTHON=$PWD/$PYTHON ;; esac
caller=$PWD
cd "$repo"

link=$(mktemp -d)
trap 'rm -r "$link"' EXIT
ln -s "$repo" "$link/batchpact"
export PYTHONPATH="$link:$repo/tests/support${PYTHONPATH:+:$PYTHONPATH}" PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
unset BATCHPACT_BACKEND BATCHPACT_MODE TRITON_INTERPRET

# Where there is a GPU, the Triton tests that ask for a device get that one.
tests() {
    # shellcheck disable=SC2046  # no test's name has a space
    "$PYTHON" -m pytest -q -p missing_packages -m "gpu or triton" "$@" \
        $(grep -rlE --include='test_*.py' 'mark\.gpu|^def test_.*[( ]device[,)]|^DEVICE =|counted_traffic' tests | sort)
}

# torch's allocator would hide an overrun inside one of its blocks, and probes the driver with calls that fail.
sanitize() {
    sanitizer=$(PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin command -v compute-sanitizer) || {
        echo "compute-sanitizer, of the CUDA toolkit, is neither on PATH nor under CUDA_HOME" >&2
        return 1
    }
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 "$sanitizer" "$@" --error-exitcode 1 --report-api-errors no \
        --launch-timeout 0 "$PYTHON" -c "$DOCTOR"
}

step() {
    case $1 in
    doctor) "$PYTHON" -c "$DOCTOR" ;;
    tests) tests ;;
    memcheck) sanitize --tool memcheck --padding 32 ;;
    racecheck) sanitize --tool racecheck ;;
    copies) "$PYTHON" benchmarks/run.py gpu_copies ;;
    values) "$PYTHON" benchmarks/bench_values.py --device cuda ;;
    replay) "$PYTHON" benchmarks/run.py gpu_replay ;;
    *.py) (cd "$caller" && "$PYTHON" -- "$1") ;;
    esac
}

if [ "$*" = --list ]; then
    tests --collect-only
    exit
fi
[ $# -gt 0 ] || set -- all
if [ "$1" = all ]; then
    shift
    # shellcheck disable=SC2086
    set -- $STEPS "$@"
fi
for name; do
    case $name in *.py) (cd "$caller" && [ -f "$name" ]) && continue ;; esac
    for known in $STEPS; do
        [ "$name" != "$known" ] || continue 2
    done
    echo "usage: $0 [--list | [all] STEP...], where a step is one of: $STEPS, or a .py file that exists" >&2
    exit 2
done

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

# Each step verifies its own results, so all are worth running after one has failed.
passed="" failed=""
for name; do
    printf '\n## %s\n\n' "$name"
    if step "$name"; then passed="$passed $name"; else failed="$failed $name"; fi
done
printf '\npassed:%s\nfailed:%s\n' "${passed:- none}" "${failed:- none}"
[ -z "$failed" ]
