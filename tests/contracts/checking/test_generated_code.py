"""Generated code only saves time: with it and without it, every call gets the same verdict."""

import collections
import random

import pytest
from random_hints import Values, argument, array, record, typed_dict

from batchpact.contracts import ContractError, check, checked
from batchpact.contracts.checking.quick import Code

CALLS = 20


def function_calls(rng, parameter=argument):
    hints = [parameter(rng), *(argument(rng) for _ in range(rng.randint(0, 2)))]
    names, result = [f"p{index}" for index in range(len(hints))], argument(rng)
    last = rng.choice(["{}", "{}", "{}=None", "*, {}", "*{}"])
    namespace = {}
    exec(f"def f(out, {', '.join([*names[:-1], last.format(names[-1])])}): return out", namespace)
    annotations = {name: hint.annotation for name, hint in zip(names, hints, strict=True)}
    namespace["f"].__annotations__ = annotations | {"return": result.annotation}
    function = checked(namespace["f"])

    def call(values):
        *args, final = map(values.make, hints)
        if last == "*, {}":
            return function(values.make(result), *args, **{names[-1]: final})
        is_left_out = last != "{}" and values.rng.random() < 0.3
        return function(values.make(result), *args, *[final][is_left_out:])

    return call


def checks_of_a_record(rng):
    hint = record(rng)
    return lambda values: check(hint.make(values))


def constructions(rng):
    hint = record(rng)
    checked(hint.annotation)
    return hint.make


def calls_with_a_record(rng):
    batch, other = rng.choice([record, typed_dict])(rng), array(rng, "b")

    @checked
    def function(before: other.annotation, batch: batch.annotation) -> other.annotation:
        return before

    return lambda values: function(values.make(other), values.make(batch))


def verdicts(subject, seed):
    rng = random.Random(seed)
    call, found = subject(rng), []
    for number in range(CALLS):
        try:
            call(Values(random.Random(f"{seed} {number}")))
            found.append(None)
        except ContractError as error:
            found.append((error.kind, error.path))
    return found


@pytest.mark.parametrize("subject", [function_calls, checks_of_a_record, constructions, calls_with_a_record])
def test_generated_code_never_accepts_what_the_exact_checks_refuse(subject, monkeypatch):
    generate, tally, seeds = Code.function, collections.Counter(), range(100)

    def counting(*args):
        function = generate(*args)

        def counted(*args, **kwargs):
            sizes = function(*args, **kwargs)
            tally["accepted early"] += sizes is not None
            return sizes

        return counted

    for seed in seeds:
        monkeypatch.setattr(Code, "function", lambda *args: lambda *args, **kwargs: None)
        exact = verdicts(subject, seed)
        monkeypatch.setattr(Code, "function", counting)
        assert verdicts(subject, seed) == exact, f"seed {seed}"
        tally.update("accepted" if verdict is None else "refused" for verdict in exact)
    assert min(tally[name] for name in ("accepted", "accepted early", "refused")) > 0.2 * CALLS * len(seeds)
