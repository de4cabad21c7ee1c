"""Promises that several profiles make."""

from typing import Any

from ..markers import Finite, Mask, Within
from ..watching.requirements import Promises

# Rounding may leave the log-probability of a certain token a little above zero.
LOG_PROBS = Finite(), Within(high=1e-3)

# By the names of verl's columns, which its TransferQueue carries too.
VERL_COLUMNS = Promises(
    {
        **dict.fromkeys(("attention_mask", "response_mask"), (Mask(),)),
        **dict.fromkeys(("input_ids", "prompts", "responses"), (Within(0),)),
        **dict.fromkeys(("old_log_probs", "ref_log_prob"), LOG_PROBS),
        **dict.fromkeys(("rm_scores", "token_level_rewards", "values", "advantages", "returns"), (Finite(),)),
    }
)


def vocabulary(config: Any, tokenizer: Any) -> Within:
    """A model may sample ids that its tokenizer lacks, and a tokenizer may add ids for images."""
    return Within(0, max(config.get_text_config().vocab_size, 0 if tokenizer is None else len(tokenizer)) - 1)
