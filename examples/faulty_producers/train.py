"""A consumer that tests for a key, which makes the fix to its producer unsafe."""


def loss_weight(scored):
    return 2.0 if "critiques" in scored else 1.0
