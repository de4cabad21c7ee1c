"""A small DQN that learns CartPole from prioritized replay, in the same way on every run.

pip install gymnasium
python examples/cartpole_dqn.py --dump run_a
python examples/cartpole_dqn.py --dump run_b
batchpact compare-per run_a run_b
"""

import argparse
import copy
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from batchpact.contracts.replay import PrioritizedBuffer

ENVIRONMENTS = 16
BATCH_SIZE = 128
DISCOUNT = 0.98
TARGET_PERIOD = 20
REPORT_PERIOD = 250


@dataclass
class Transitions:
    state: Float[Tensor, "b 4"]
    action: Int[Tensor, " b"]
    reward: Float[Tensor, " b"]
    next_state: Float[Tensor, "b 4"]
    terminated: Bool[Tensor, " b"]


def make_environments() -> gym.vector.VectorEnv:
    return gym.make_vec("CartPole-v1", ENVIRONMENTS, vectorization_mode="vector_entry_point")


def greedy(network: nn.Module, state: np.ndarray) -> np.ndarray:
    with torch.no_grad():
        return network(torch.from_numpy(state)).argmax(dim=1).numpy()


def td_errors(network: nn.Module, target: nn.Module, batch: Transitions) -> Tensor:
    with torch.no_grad():
        future = target(batch.next_state).amax(dim=1) * ~batch.terminated
    return network(batch.state).gather(1, batch.action[:, None])[:, 0] - (batch.reward + DISCOUNT * future)


def mean_return(network: nn.Module, seed: int) -> float:
    """Over one greedy episode in each environment. Acting at random gets about 22, and the most is 500."""
    environments = make_environments()
    state, _ = environments.reset(seed=seed)
    returns, running = np.zeros(ENVIRONMENTS), np.ones(ENVIRONMENTS, dtype=bool)
    while running.any():
        state, reward, terminated, truncated, _ = environments.step(greedy(network, state))
        returns += reward * running
        running &= ~(terminated | truncated)
    return float(returns.mean())


def train(steps: int, seed: int, dump: str | None) -> None:
    torch.set_num_threads(1)  # the network is tiny, and its float sums then have one order
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    network = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))
    target = copy.deepcopy(network)
    optimizer = torch.optim.Adam(network.parameters(), lr=2e-3)
    buffer: PrioritizedBuffer[Transitions] = PrioritizedBuffer(20_000, seed=seed)
    environments = make_environments()
    state, _ = environments.reset(seed=seed)
    # The step after an episode's last only resets its environment, and is not a transition.
    playing = np.ones(ENVIRONMENTS, dtype=bool)

    for step in range(1, steps + 1):
        explores = rng.random(ENVIRONMENTS) < max(0.05, 1 - 2 * step / steps)
        action = np.where(explores, rng.integers(2, size=ENVIRONMENTS), greedy(network, state))
        next_state, reward, terminated, truncated, _ = environments.step(action)
        columns = (state, action, reward, next_state, terminated)
        buffer.add(Transitions(*(torch.from_numpy(column[playing]) for column in columns)))
        state, playing = next_state, ~(terminated | truncated)

        batch, draw = buffer.sample(BATCH_SIZE, beta=0.4 + 0.6 * step / steps)
        if step % REPORT_PERIOD == 0:
            print(f"step {step}: mean return {mean_return(network, seed + 1):.0f}")
            if dump:
                buffer.dump(dump, step)  # before the update, so that the tree is the one that was sampled

        errors = td_errors(network, target, batch)
        optimizer.zero_grad()
        (draw.weights * errors.square()).mean().backward()
        optimizer.step()
        buffer.update(draw.indices, errors.abs() + 1e-3, stamps=draw.stamps)
        if step % TARGET_PERIOD == 0:
            target.load_state_dict(network.state_dict())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dump", metavar="FOLDER", help="write the sampler's state here at each report")
    args = parser.parse_args()
    train(args.steps, args.seed, args.dump)
