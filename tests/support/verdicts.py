"""Assert one verdict of concat, of check_shards and of Signatures, and that the shards stay as they were."""

import pickle

from rollouts import plain, refused

from batchpact.contracts import check_shards, concat, describe


def _signatures(shards, options):
    return pickle.loads(pickle.dumps([describe(shard, **options) for shard in shards]))


def merges(shards, **options):
    before = plain(shards)
    check_shards(shards, **options)
    check_shards(_signatures(shards, options))
    merged = concat(shards, **options)
    assert plain(shards) == before
    return merged


def rejects(shards, match, path, shard, **options):
    """For faults between shards that are each sound."""
    before, signatures = plain(shards), _signatures(shards, options)
    for call in (check_shards, concat):
        with refused(match, path, shard) as caught:
            call(shards, **options)
    with refused(match, path, shard):
        check_shards(signatures)
    assert plain(shards) == before
    return caught.value
