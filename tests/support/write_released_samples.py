"""Write the samples that tests/released/samples lacks. Run it with a release installed, not a checkout.

A sample that exists is never written again: it stands for the files that users already have.
"""

import io
import json
import pickle
from pathlib import Path

import released_batches as batches
import released_interface as interface
import torch

SAMPLES = Path(__file__).parents[1] / "released/samples"


def saved(state):
    torch.save(state, stream := io.BytesIO())
    return stream.getvalue()


def as_json(entries):
    """One entry a line."""
    lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items())
    return f"{{\n{lines}\n}}\n".encode()


def samples():
    for name, case in batches.CASES.items():
        yield f"buffers/{name}.pt", saved(case.used().state_dict())
    yield "stale_size.pt", saved(batches.Case(batches.sized).used().state_dict())
    for name, make in batches.OLD_DEFAULTS.items():
        yield f"old_defaults/{name}.pt", saved(batches.filled_with(make).state_dict())
    yield "unread_typed_dict.pt", saved(batches.used_by_stage().state_dict())
    draws = batches.numbers_of(batches.go_on(sampler := batches.used_sampler(), len))
    yield "continued.json", as_json({"draws": draws, "stale_updates": sampler.stale_updates})
    for name, value in {
        "buffer": batches.PICKLED_CASE.used(),
        "sampler": batches.used_sampler(),
        "draw": batches.used_sampler().sample(8),
        "unfused": batches.unfused([1, 2]),
        "markers": batches.MARKERS,
        "schema": batches.SCHEMA,
        "error": batches.ERROR,
    }.items():
        yield f"pickles/{name}.pkl", pickle.dumps(value, protocol=4)
    yield "exports.json", as_json(interface.exports())
    yield "commands.json", as_json({name: interface.usage(name) for name in interface.subcommands()})


if __name__ == "__main__":
    for name, data in samples():
        if not (path := SAMPLES / name).exists():
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(data)
