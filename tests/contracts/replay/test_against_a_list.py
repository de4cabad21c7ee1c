import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from replay_model import expected_indices, expected_mass, masses

from batchpact.contracts import ContractError
from batchpact.contracts.replay import PrioritizedSampler

PRIORITIES = st.sampled_from([0.0, 1e-300, 1e6]) | st.floats(1e-8, 1e6)


class SamplerAndList(RuleBasedStateMachine):
    """`rows` holds the priority of every row ever added, so a row's stamp is its position."""

    def __init__(self, device):
        super().__init__()
        self.device = device
        self.rows = []
        self.largest = self.draws = self.stale = 0

    @initialize(capacity=st.sampled_from([1, 3, 8, 9, 70]), seed=st.integers(0, 2**64 - 1))
    def start(self, capacity, seed):
        self.capacity, self.seed = capacity, seed
        self.sampler = PrioritizedSampler(capacity, seed=seed, device=self.device)

    def live_rows(self):
        return sorted(range(len(self.rows))[-self.capacity :], key=lambda row: row % self.capacity)

    @rule(priorities=st.lists(PRIORITIES, max_size=12), default=st.booleans())
    def add(self, priorities, default):
        priorities = priorities[: self.capacity]
        slots = self.sampler.add(len(priorities), None if default else priorities)
        assert slots.tolist() == [(len(self.rows) + i) % self.capacity for i in range(len(priorities))]
        self.rows += [self.largest or 1.0] * len(priorities) if default else priorities
        self.largest = max([self.largest, *self.rows])

    @rule(entries=st.lists(st.tuples(st.integers(0, 999), PRIORITIES), max_size=12), stamped=st.booleans())
    def update(self, entries, stamped):
        candidates = range(len(self.rows)) if stamped else self.live_rows()
        rows = [candidates[pick % len(candidates)] for pick, _ in entries if candidates]
        priorities = [priority for _, priority in entries[: len(rows)]]
        self.sampler.update(
            [row % self.capacity for row in rows], priorities, stamps=rows if stamped else None
        )
        for row, priority in zip(rows, priorities, strict=True):
            if row in self.live_rows():
                self.rows[row], self.largest = priority, max(self.largest, priority)
            else:
                self.stale += 1

    @rule(batch_size=st.integers(1, 20))
    def sample(self, batch_size):
        live = self.live_rows()
        if not any(self.rows[row] for row in live):
            with pytest.raises(ContractError, match="nothing to sample"):
                self.sampler.sample(batch_size)
            return
        expected = expected_indices(masses(self.sampler), batch_size, seed=self.seed, draw=self.draws)
        draw = self.sampler.sample(batch_size)
        self.draws += 1
        assert draw.indices.tolist() == expected
        assert draw.stamps.tolist() == [live[slot] for slot in expected]

    @rule()
    def refuse_an_update(self):
        with pytest.raises(ContractError):
            self.sampler.update([0, len(self.sampler)], [7, 7])

    @rule()
    def resume(self):
        state, self.sampler = self.sampler.state_dict(), PrioritizedSampler(self.capacity, device=self.device)
        self.sampler.load_state_dict(state)

    @invariant()
    def agree(self):
        expected = [expected_mass(self.rows[row], capacity=self.capacity) for row in self.live_rows()]
        assert masses(self.sampler) == pytest.approx(expected, rel=1e-7, abs=0.51)
        assert self.sampler._tree.nodes[0] == sum(masses(self.sampler))
        assert (len(self.sampler), self.sampler.stale_updates) == (len(expected), self.stale)


def test_any_sequence_of_calls_matches_a_plain_list(backend, device):
    runs = 3 if backend == "triton" else 25
    options = settings(
        max_examples=runs, stateful_step_count=25, deadline=None, derandomize=True, database=None
    )
    run_state_machine_as_test(lambda: SamplerAndList(device), settings=options)
