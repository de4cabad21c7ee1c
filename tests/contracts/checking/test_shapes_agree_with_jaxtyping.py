import random

import jaxtyping
import numpy as np
import pytest
import torch
from beartype import beartype

from batchpact.contracts import ContractError, checked

SINGLE = ["a", "b", "c", "a", "b", "1", "2", "3", "_", "_x", "#a", "#b", "#2", "n=a", "n=2"]
EXPRESSIONS = ["a+1", "2*b", "a+b", "a-1", "min(a,b)", "#a+1", "{size}", "{size}+a"]
MANY = ["...", "*v", "*v", "*#v", "#*v", "*w", "*_"]
DTYPES = ["Shaped", "Shaped", "Num", "Real", "Float", "Float32", "Int", "Integer", "UInt8", "Bool", "Inexact"]
ARRAY_DTYPES = ["float32", "float64", "float16", "int64", "int32", "uint8", "bool", "complex64"]


def random_annotation(rng):
    axes = [rng.choice(EXPRESSIONS if rng.random() < 0.1 else SINGLE) for _ in range(rng.randrange(4))]
    if rng.random() < 0.4:
        axes.insert(rng.randint(0, len(axes)), rng.choice(MANY))
    return getattr(jaxtyping, rng.choice(DTYPES))[rng.choice([torch.Tensor, np.ndarray]), " ".join(axes)]


def nearly_right_value(rng, annotation, sizes):
    shape = []
    for axis in annotation.dim_str.split():
        name = axis.rpartition("=")[2].lstrip("#*").replace("{size}", "2")
        if ("*" in axis[:2] and not axis[0].isdigit()) or axis == "...":
            many = list(sizes.get(name, (2,)))
            shape += (
                [1 if rng.random() < 0.3 else n for n in many][rng.randrange(2) :] if "#" in axis else many
            )
        else:
            shape.append(1 if "#" in axis and rng.random() < 0.5 else eval(name, {"_": 2, "_x": 3, **sizes}))
    if shape and rng.random() < 0.12:
        shape[rng.randrange(len(shape))] = rng.randrange(4)
    if rng.random() < 0.03:
        shape.append(2)
    fitting = [d for d in ARRAY_DTYPES if not isinstance(annotation.dtypes, tuple) or d in annotation.dtypes]
    array = np.zeros(shape, rng.choice(fitting if rng.random() < 0.96 else ARRAY_DTYPES))
    return (
        array if (annotation.array_type is np.ndarray) == (rng.random() < 0.98) else torch.from_numpy(array)
    )


def passes(function, arguments, error):
    try:
        function(*arguments)
    except error:
        return False
    return True


@pytest.mark.parametrize("seed", range(4))
def test_same_verdict_on_dense_arguments(seed):
    rng = random.Random(seed)
    verdicts = []
    for _ in range(60):

        def function(x, y, z, result, size=2):
            return result

        hints = {name: random_annotation(rng) for name in ("x", "y", "z", "return")}
        function.__annotations__ = dict(hints)
        if rng.random() < 0.3:
            function.__annotations__["y"] = hints["y"] | None
        if rng.random() < 0.2:
            function.__annotations__["z"] = hints["z"] | random_annotation(rng)
        ours, theirs = checked(function), jaxtyping.jaxtyped(typechecker=beartype)(function)
        for _ in range(8):
            sizes = {name: rng.randint(1, 3) for name in "abc"} | {"v": (2, 3), "w": ()}
            arguments = [nearly_right_value(rng, hint, sizes) for hint in hints.values()]
            try:
                expected = passes(theirs, arguments, jaxtyping.TypeCheckError)
            except jaxtyping.AnnotationError:  # an expression before its names, which only we accept
                continue
            assert passes(ours, arguments, ContractError) == expected, (hints, [a.shape for a in arguments])
            verdicts.append(expected)
    assert min(verdicts.count(True), verdicts.count(False)) > 80
