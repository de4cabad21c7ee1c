"""BP201: a producer whose key set, or whose None-or-rows value, depends on the data."""

from ..rule import Example, Rule
from .hazards import find

EXPLANATION = """\
A worker that happens to get only text leaves out the images, or passes None for them, while its
neighbour passes a list. Merging the two drops the field or leaves it short, and rows then carry
another sample's data.

A condition counts if it asks whether some, all or the first of the rows have a value, the field is made
of those rows, and the result leaves the function as data. It may be written through a flag, as a `match`, or
as a `try` around a read of every row. Settings, metrics, keyword arguments and request bodies are left alone,
and so are tensors that are joined by patch, to which a shard of text rightly adds nothing.
What the source gives no evidence of harm for is left to BP203 and BP204.

The fix gives the field one entry for each row in every shard, with None where a row lacks the value. A tensor
can't hold None, so it has no fix: refuse mixed rows, or declare a default with `Fill`.
"""

FAILING = (
    Example(
        "a list that collapses to None",
        """
        def condition(rows):
            images = [row.image for row in rows]
            has_images = any(image is not None for image in images)
            return Conditions(images=images if has_images else None)
        """,
        """
        def condition(rows):
            images = [row.image for row in rows]
            return Conditions(images=images)
        """,
        safe=True,
    ),
    Example(
        "a key that the first row decides",
        """
        def collate(rows):
            batch = {"prompts": [row["prompt"] for row in rows]}
            if "image" in rows[0]:
                batch["images"] = [row.get("image") for row in rows]
            return batch
        """,
        """
        def collate(rows):
            batch = {"prompts": [row["prompt"] for row in rows]}
            batch["images"] = [row.get("image") for row in rows]
            return batch
        """,
    ),
    Example(
        "an early return, with a reader that tests for the key",
        """
        def collate(rows):
            prompts = [row.prompt for row in rows]
            if all(row.image is None for row in rows):
                return {"prompts": prompts}
            return {"prompts": prompts, "images": [row.image for row in rows]}

        def is_multimodal(batch):
            return "images" in batch
        """,
        """
        def collate(rows):
            prompts = [row.prompt for row in rows]
            if all(row.image is None for row in rows):
                return {"prompts": prompts, "images": [None] * len(rows)}
            return {"prompts": prompts, "images": [row.image for row in rows]}

        def is_multimodal(batch):
            return any(each is not None for each in batch.get("images", ()))
        """,
    ),
)

PASSING = (
    Example(
        "a key that a setting decides, the same on every worker",
        """
        def collate(rows, config):
            batch = {"prompts": [row.prompt for row in rows]}
            if config.keep_images:
                batch["images"] = [row.image for row in rows]
            return batch
        """,
    ),
    Example(
        "keyword arguments",
        """
        def generate(model, rows):
            extra = {}
            if any(row.image for row in rows):
                extra["images"] = [row.image for row in rows]
            return model(**extra)
        """,
    ),
    Example(
        "pixels that are joined by patch",
        """
        def collate(rows):
            batch = {"prompts": [row["prompt"] for row in rows]}
            patches = [row["pixels"] for row in rows if "pixels" in row]
            if patches:
                batch["pixel_values"] = torch.cat(patches)
            return batch
        """,
    ),
)

RULE = Rule(
    code="BP201",
    name="data-dependent-keys",
    summary="a producer whose key set, or whose None-or-rows value, depends on the data",
    explanation=EXPLANATION,
    find=find,
    failing=FAILING,
    passing=PASSING,
)
