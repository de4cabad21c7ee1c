"""A small DQN that learns CartPole from prioritized replay, in the same way on every run.

pip install gymnasium
python examples/cartpole_dqn.py --dump run_a
python examples/cartpole_dqn.py --dump run_b
batchpact compare-per run_a run_b

With --checkpoints FOLDER, a run that is killed goes on from its last report, to the same weights.
"""

import argparse
import copy
import pickle
import shutil
from dataclasses import dataclass
from pathlib import Path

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


class Run:
    """All that the next step depends on, but for the buffer."""

    def __init__(self, seed: int) -> None:
        torch.manual_seed(seed)
        self.step, self.rng = 0, np.random.default_rng(seed)
        layers = nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)
        self.network = nn.Sequential(*layers)
        self.target = copy.deepcopy(self.network)
        self.optimizer = torch.optim.Adam(self.network.parameters(), lr=2e-3)
        self.environments = make_environments()
        self.state, _ = self.environments.reset(seed=seed)
        # The step after an episode's last only resets its environment, and is not a transition.
        self.playing = np.ones(ENVIRONMENTS, dtype=bool)

    def play(self, buffer: PrioritizedBuffer[Transitions], epsilon: float) -> None:
        explores = self.rng.random(ENVIRONMENTS) < epsilon
        action = np.where(explores, self.rng.integers(2, size=ENVIRONMENTS), greedy(self.network, self.state))
        next_state, reward, terminated, truncated, _ = self.environments.step(action)
        for i in np.flatnonzero(self.playing):
            before, after = torch.from_numpy(self.state[i]), torch.from_numpy(next_state[i])
            buffer.add_row(Transitions(before, action[i], reward[i], after, terminated[i]))
        self.state, self.playing = next_state, ~(terminated | truncated)

    def learn(self, batch: Transitions, weights: Tensor) -> Tensor:
        errors = td_errors(self.network, self.target, batch)
        self.optimizer.zero_grad()
        (weights * errors.square()).mean().backward()
        self.optimizer.step()
        if self.step % TARGET_PERIOD == 0:
            self.target.load_state_dict(self.network.state_dict())
        return errors


def save(run: Run, buffer: PrioritizedBuffer[Transitions], folder: Path) -> None:
    """The two must be of one step, so the run's file names the buffer's folder, and is replaced last."""
    buffer.save(folder / f"replay_{run.step}")
    (folder / "run.partial").write_bytes(pickle.dumps(vars(run)))
    (folder / "run.partial").replace(folder / "run.pickle")
    shutil.rmtree(folder / f"replay_{run.step - REPORT_PERIOD}", ignore_errors=True)


def train(steps: int, seed: int, dump: str | None = None, checkpoints: Path | None = None) -> nn.Module:
    torch.set_num_threads(1)  # the network is tiny, and its float sums then have one order
    run = Run(seed)
    buffer: PrioritizedBuffer[Transitions] = PrioritizedBuffer(20_000, schema=Transitions, seed=seed)
    if checkpoints and (checkpoints / "run.pickle").exists():
        vars(run).update(pickle.loads((checkpoints / "run.pickle").read_bytes()))
        buffer.load(checkpoints / f"replay_{run.step}")
        print(f"resumed at step {run.step}, with {len(buffer)} transitions")

    while run.step < steps:
        run.step += 1
        run.play(buffer, epsilon=max(0.05, 1 - 2 * run.step / steps))
        batch, draw = buffer.sample(BATCH_SIZE, beta=0.4 + 0.6 * run.step / steps)
        reports = run.step % REPORT_PERIOD == 0
        if reports:
            print(f"step {run.step}: mean return {mean_return(run.network, seed + 1):.0f}", flush=True)
            if dump:
                buffer.dump(dump, run.step)  # before the update, so that the tree is the one that was sampled
        errors = run.learn(batch, draw.weights)
        buffer.update(draw.indices, errors.abs() + 1e-3, stamps=draw.stamps)
        if reports and checkpoints:
            save(run, buffer, checkpoints)
    return run.network


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dump", metavar="FOLDER", help="write the sampler's state here at each report")
    parser.add_argument("--checkpoints", metavar="FOLDER", type=Path, help="save here, and resume from here")
    args = parser.parse_args()
    train(args.steps, args.seed, args.dump, args.checkpoints)
