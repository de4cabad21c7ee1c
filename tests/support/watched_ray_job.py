"""A job for `batchpact run` on a cluster that is up already. Usage: watched_ray_job.py ADDRESS

Its workers run a module's function, the script's own, and verl's V1 hand-overs through a real TransferQueue.
"""

import asyncio
import json
import os
import sys

import ray
import torch
import transfer_queue as tq
from omegaconf import OmegaConf
from tensordict import TensorDict
from verl.trainer.ppo.padding_utils import upsample_batch_to_divisible_size
from verl.utils import tensordict_utils as tu
from verl.utils.transferqueue_utils import tqbridge

SHORT = {"ids": torch.ones(4, 2), "mask": torch.ones(4, 2), "reward": torch.ones(3)}


def in_script(batch):
    return len(batch)


@ray.remote
def task(batch):
    import steps

    steps.step(batch)
    return in_script(batch), os.environ["THEIRS"], os.environ["SUBMITTED"]


@ray.remote(num_cpus=0)
class Actor:
    async def update(self, batch):
        return len(batch)


def jagged(lengths, value=0.0):
    return torch.nested.as_nested_tensor([torch.full((n,), value) for n in lengths], layout=torch.jagged)


def roll_out(key, length, without=()):
    """One row, as verl's agent loop stores it."""
    ones = torch.ones(length, dtype=torch.int64)
    row = {
        "prompts": ones[:2],
        "responses": ones,
        "response_mask": ones,
        "rm_scores": ones.float(),
        "uid": "u",
    }
    row |= {"input_ids": torch.cat([ones[:2], ones]), "position_ids": torch.arange(length + 2).repeat(4, 1)}
    tag = {"prompt_len": 2, "response_len": length, "seq_len": length + 2}
    fields = tu.list_of_dict_to_tensordict([{name: row[name] for name in row if name not in without}])
    asyncio.run(tq.async_kv_batch_put(keys=[key], partition_id="train", fields=fields, tags=[tag]))
    return tag


@tqbridge()
def compute_values(data, value):
    tu.maybe_fix_3d_position_ids(data)
    return TensorDict({"values": jagged([len(row) for row in data["input_ids"].unbind()], value)}, len(data))


def put(keys, **columns):
    tq.kv_batch_put(keys=keys, partition_id="train", fields=TensorDict(columns, len(keys)))


def use_the_queue():
    tq.init(OmegaConf.create({"backend": {"SimpleStorage": {"num_data_storage_units": 1}}}))
    keys = ["a", "b", "c"]
    tags = [roll_out(key, length) for key, length in zip(keys, (3, 5, 3), strict=True)]
    batch = upsample_batch_to_divisible_size(tq.KVBatchMeta(keys, tags, "train"), 4, eos_token_id=1)
    compute_values(batch, 0.0)
    put(batch.keys, advantages=jagged([3, 5, 3, 1]))
    fetched = tq.kv_batch_get(
        keys=batch.keys, partition_id="train", select_fields=["advantages", "responses"]
    )
    assert len(fetched) == 4

    put(keys, old_log_probs=jagged([5, 3, 3]))  # the rows are in another order than their keys
    tq.kv_batch_get(keys=keys, partition_id="train", select_fields=["old_log_probs", "responses"])
    put(keys, returns=jagged([3, 5, 3], torch.nan))
    compute_values(tq.KVBatchMeta(["a", "c"], tags[::2], "train", ["input_ids", "position_ids"]), torch.inf)
    roll_out("d", 4, without=["rm_scores"])
    tq.close()


if __name__ == "__main__":
    variables = {"THEIRS": "kept", "PYTHONPATH": os.pathsep.join([os.getcwd(), "${PYTHONPATH}"])}
    # As `ray job submit` hands over the environment that it was given.
    os.environ["RAY_JOB_CONFIG_JSON_ENV_VAR"] = json.dumps(
        {"runtime_env": {"env_vars": {"SUBMITTED": "kept"}}}
    )
    ray.init(sys.argv[1], _node_ip_address="127.0.0.1", runtime_env={"env_vars": variables})
    assert ray.get(task.remote(SHORT)) == (3, "kept", "kept")
    assert ray.get(Actor.remote().update.remote(SHORT)) == 3
    use_the_queue()
