"""What `batchpact rule BP201` and the manual say. The tests run every example."""

from ..rule import Example

EXPLANATION = """\
A worker that happens to get only text leaves out the images, or passes None for them, while its
neighbour passes a list. Merging the two drops the field or leaves it short, and rows then carry
another sample's data.

After the fix the producer gives the same keys for every input: a list with None where a row lacks the
value, an object array for a DataProto, a `NonTensorStack` for a TensorDict, or a plain None in a dict
that is one row. A tensor can't hold None, so such a field has no automatic fix unless you declare the
producer.

A condition counts if it looks across the rows (`any`, `all`, `rows[0]`, a filtered list, a loop over
them, or a flag set from one of these), the value is built from those rows, and the result leaves the
function as data. It may be an `if`, a `match`, or a `try` around a read of every row. Keyword arguments,
configuration, metrics and request bodies are left alone.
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
                batch["images"] = [row["image"] for row in rows]
            return batch
        """,
        """
        def collate(rows):
            batch = {"prompts": [row["prompt"] for row in rows]}
            batch["images"] = [row.get("image") for row in rows]
            return batch
        """,
        safe=True,
    ),
    Example(
        "an early return, with a consumer that tests for the key",
        """
        def collate(rows):
            prompts = [row.prompt for row in rows]
            if not any(row.image for row in rows):
                return {"prompts": prompts}
            return {"prompts": prompts, "images": [row.image for row in rows]}

        def is_multimodal(batch):
            return "images" in batch
        """,
        """
        def collate(rows):
            prompts = [row.prompt for row in rows]
            if not any(row.image for row in rows):
                return {"prompts": prompts, "images": [None] * len(rows)}
            return {"prompts": prompts, "images": [row.image for row in rows]}

        def is_multimodal(batch):
            return "images" in batch
        """,
    ),
    Example(
        "a row that drops its empty fields",
        """
        @dataclass
        class Sample:
            prompt: str
            image: Image | None = None

            def to_dict(self):
                return {name: value for name, value in asdict(self).items() if value is not None}
        """,
        """
        @dataclass
        class Sample:
            prompt: str
            image: Image | None = None

            def to_dict(self):
                return asdict(self)
        """,
        safe=True,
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
)
