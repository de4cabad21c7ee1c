"""The words of the field. They are all that the rules know about names: none is one trainer's own."""

from __future__ import annotations

import re

from .syntax import words


def _set(listing: str) -> frozenset[str]:
    """Each word, and its plural."""
    forms = ((word, f"{word}s", re.sub("y$", "i", word) + "es") for word in listing.split())
    return frozenset().union(*forms)


NOT_DATA = _set(
    "kwarg kw kwd arg argument param parameter option opt config configuration cfg conf setting env header "
    "metric stat statistic log logging logger summary report timing counter status meta metadata "
    "payload request req body query message schema spec space checkpoint ckpt "
    "error exception preview descriptor"
)
"""A mapping or a class with a name that ends in one of these is no batch."""

REPORTING = _set(
    "metric stat statistic log logging logger wandb summary summarize report config kwarg payload"
)
"""Nor is what a function with one of these in its name makes."""

SENDING = _set("print info debug warning post patch send urlopen dump add_scalar log publish")
"""A mapping that is given to a function with one of these in its name is shown or sent, not trained on."""

SETTINGS_KEYS = frozenset(("model", "stream", "max_tokens", "top_p", "env_vars", "pip", "working_dir"))
"""A mapping with such a key is a request body or a worker's environment, unless the key has a column."""

TRAINING = _set("train fit learn put push scatter concat")
"""A mapping that is given to a function with one of these in its name goes on as data."""

MERGED = frozenset(("DataProto", "TensorDict", "get_tensordict"))
"""Containers that workers make, and that are then joined."""

BATCH = _set("batch shard proto conditions")

ID_LISTS = ("ids", "uid", "uids", "uuids", "sample_ids", "row_ids", "request_ids", "prompts", "input_ids")
"""A batch has one of these for each row, so they give its length."""

MEDIA = _set("pixel image img video audio clips frame patch grid media modal multimodal mm vision visual")
"""Rows of one dataset differ in having these. Their tensors are joined by patch, not by row."""

COMPUTED = _set(
    "mask position logprob logp prob logit entropy advantage return value baseline embed embedding hidden "
    "latent routed router"
)
"""A run computes these, so its settings decide whether rows have them. Most else comes with the data."""

ALONG_TOKENS = _set(
    "token mask label response completion prompt reward score logprob logp prob logit entropy advantage "
    "return embed embedding hidden route router routed"
)
"""Tensors with these names have one entry, or one vector, for each token."""

FEATURES = _set("dim vocab hidden feature channel")
"""A size with such a name is the same in every row."""

_TAKES_ONE = _set("from for process handle run serve generate rollout")


def has(name: str, vocabulary: frozenset[str]) -> bool:
    return not vocabulary.isdisjoint(words(name))


def is_plural(name: str) -> bool:
    return name.endswith(("s", "list"))


def is_not_data(name: str) -> bool:
    """True for `gen_kwargs`, `metrics_dict` and `state_dict`, but not for `log_probs` or `meta_batch`."""
    parts = [word for word in words(name) if word not in ("dict", "list", "info", "data", "map", "all")]
    return name.endswith(("state_dict", "state_dicts")) or (
        bool(parts) and (parts[-1] in NOT_DATA or "metrics" in parts or "metric" in parts)
    )


def is_reporting(function: str) -> bool:
    """True for `compute_metrics`, `log_step` and `build_request`, but not for `compute_log_probs`."""
    verb, made, *_ = *words(function), "", ""
    builds = verb in ("build", "make", "create", "to")
    if verb == "collate" or (builds and made in BATCH and not is_not_data(function.partition("_from_")[0])):
        return False
    gives_one = (builds and is_not_data(function)) or words(function)[-1:] in (("request",), ("body",))
    named = has(function.replace("log_prob", "").replace("log_p", ""), REPORTING)
    return named or "state_dict" in function or (gives_one and not has(function, _TAKES_ONE))
