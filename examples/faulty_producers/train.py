"""A reader that tests for a key. A rewrite of its producer would break it, so none is offered."""


def loss_weight(scored):
    return 2.0 if "critiques" in scored else 1.0
