"""The tables of the dataflow pass answer as plain dicts do, whatever their size."""

import random

from batchpact.codemods.analysis.tables import differing, updated


def test_copies_that_branch_at_random_keep_their_entries_and_know_their_differences():
    chance, versions = random.Random(0), [({}, {})]
    for _ in range(600):
        table, plain = chance.choice(versions[-3:])
        changes = {str(chance.randrange(400)): object() for _ in range(chance.randrange(6))}
        versions.append((updated(table, changes), plain | changes))
        (first, one), (second, other) = versions[-1], chance.choice(versions[-8:])
        expected = {key for key in one | other if one.get(key) is not other.get(key)}
        assert sorted(differing(first, second)) == sorted(expected)
    assert all(list(table.items()) == list(plain.items()) for table, plain in versions[::20])
    assert type(versions[-1][0]) is not dict
