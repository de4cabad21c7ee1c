"""Shared values get one verdict, whether they meet in one process or as Signatures."""

import functools
import io
import itertools
import pickle
import random
import types

import cloudpickle
import numpy as np
import pytest
import torch
from torch import ones, tensor

from batchpact.contracts import ContractError, Shared, check_shards, concat, describe
from batchpact.contracts.batch.signature import layout_digest

FIELDS = {"value": Shared()}


class Scorer:
    def __init__(self, weight):
        self.weight = weight

    def score(self):
        return self.weight

    def other(self):
        return -self.weight


class Private:
    __slots__ = ("__value",)

    def __init__(self, value):
        self.__value = value


class Seeded(random.Random):
    def __init__(self, seed, scale):
        super().__init__(seed)
        self.scale = scale


class Comparing(Scorer):
    """Its == raises on a tensor of several elements."""

    __hash__ = None

    def __eq__(self, other):
        return vars(self) == vars(other)


def restored(n):
    generator = np.random.default_rng()
    generator.bit_generator.state = np.random.default_rng(n).bit_generator.state
    return generator


ORDERS = itertools.count()


def linked(n, size=40):
    """Each links to all the others, in an order that is new each time."""
    order = random.Random(next(ORDERS))
    peers = [types.SimpleNamespace(rank=rank) for rank in range(size)]
    for peer in peers:
        peer.peers = {other.rank: other for other in order.sample(peers, size)}
    peers[-1].rank = n
    return peers[0]


def diamonds(n):
    return functools.reduce(lambda below, _: [below, below], range(30), n)


def chained(n):
    return list(itertools.accumulate(range(300), lambda below, _: [below], initial=n))


VALUES = {
    "Random": random.Random,
    "a subclass's state": lambda n: Seeded(n, 1),
    "a subclass's attribute": lambda n: Seeded(1, n),
    "Generator": np.random.default_rng,
    "restored Generator": restored,
    "RandomState": np.random.RandomState,
    "torch.Generator": lambda n: torch.Generator().manual_seed(n),
    "partial's arguments": lambda n: functools.partial(max, n),
    "partial's keywords": lambda n: functools.partial(max, default=tensor([0, n])),
    "partial's function": lambda n: functools.partial([min, max][n - 1]),
    "method's object": lambda n: Scorer(n).score,
    "method's name": lambda n: [Scorer(1).score, Scorer(1).other][n - 1],
    "built-in method": lambda n: {"a": n}.get,
    "module's method": lambda n: [random.random, np.random.rand][n - 1],
    "lambda's code": lambda n: [lambda x: x + 2, lambda x: x * 2][n - 1],
    "lambda's default": lambda n: lambda x=n: x,
    "lambda's closure": lambda n: lambda: n,
    "evaluated lambda": lambda n: eval("lambda: n", {"n": n}),
    "module": lambda n: [io, random][n - 1],
    "private slot": Private,
    "exception": ValueError,
    "stream": lambda n: io.BytesIO(bytes(n)),
    "small with ==": lambda n: Comparing(tensor([0, n])),
    "large with ==": lambda n: Comparing(torch.arange(1000) * n),
    "mask": lambda n: np.ma.array([0, 0, 0], mask=np.arange(3) == n),
    "CSR": lambda n: (torch.eye(2) * n).to_sparse_csr(),
    "strided nested": lambda n: torch.nested.nested_tensor([ones(1), ones(2) * n]),
    "mkldnn": lambda n: (ones(2) * n).to_mkldnn(),
    "uint16": lambda n: tensor([0, n], dtype=torch.uint16),
    "bits": lambda n: tensor([0, n], dtype=torch.uint8).view(torch.bits8),
    "links": linked,
    "diamonds": diamonds,
    "chain": chained,
}


def shard(value):
    return {"x": ones(1), "value": value}


def signature(value):
    return pickle.loads(pickle.dumps(describe(shard(value), fields=FIELDS)))


@pytest.mark.filterwarnings("ignore:.*(beta state|prototype stage)")
@pytest.mark.parametrize("make", VALUES.values(), ids=VALUES)
def test_values_made_alike_are_equal_and_others_are_not(make):
    values = [make(1), make(1), make(2)]
    signatures = list(map(signature, values))
    assert concat(map(shard, values[:2]), fields=FIELDS)["value"] is values[0]
    check_shards(signatures[:2])
    # `agree` asks no more where these are equal.
    assert layout_digest(signatures[0]) != layout_digest(signatures[2])
    for shards in (map(shard, values), signatures):
        with pytest.raises(ContractError) as caught:
            check_shards(shards, fields=FIELDS)
        assert (caught.value.kind, caught.value.shard) == ("shared", 2)


def test_a_function_equals_the_copy_that_ray_would_send():
    def reward(text, bonus=1):
        return [bonus for word in text if word in {"a", "b"}]

    check_shards([signature(reward), signature(cloudpickle.loads(cloudpickle.dumps(reward)))])


def test_a_function_of_the_global_generator_does_not_change_as_it_draws():
    before = signature(random.random)
    random.random()
    check_shards([before, signature(random.random)])


def test_one_object_twice_equals_two_equal_objects():
    one = linked(1, 3)
    check_shards([signature([one, one]), signature([linked(1, 3), linked(1, 3)])])


def test_a_nan_in_a_record_does_not_hide_its_other_fields():
    def shard(step):
        return {"id": [0], "value": np.array([(step, np.nan)], [("step", "i4"), ("loss", "f4")])}

    concat([shard(1), shard(1)], fields=FIELDS)
    with pytest.raises(ContractError, match="1 != 2"):
        concat([shard(1), shard(2)], fields=FIELDS)
