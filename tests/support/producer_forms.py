"""Producers for BP201, by the verdict that each should get. The FILTERED ones are BP202's."""

SAFE = {
    "collapses as a keyword": """
        def produce(rows):
            pixels = [row.get("image") for row in rows]
            ids = [row["id"] for row in rows]
            return Conditions(ids=ids, pixels=pixels if any(p is not None for p in pixels) else None)
    """,
    "collapses through a flag": """
        def produce(rows):
            pixels = [row.get("image") for row in rows]
            has_pixels = any(p is not None for p in pixels)
            return {"ids": [row["id"] for row in rows], "pixels": pixels if has_pixels else None}
    """,
    "collapses through a loop flag": """
        def produce(rows):
            pixels, found = [], False
            for row in rows:
                pixels.append(row.get("image"))
                if "image" in row:
                    found = True
            return {"ids": [row["id"] for row in rows], "pixels": pixels if found else None}
    """,
    "collapses in a variable": """
        def produce(rows):
            pixels = [row.get("image") for row in rows]
            value = None if all(p is None for p in pixels) else pixels
            return dict(ids=[row["id"] for row in rows], pixels=value)
    """,
    "collapses by reassignment": """
        def produce(rows):
            pixels = [row.get("image") for row in rows]
            if not any(pixels):  # text only
                pixels = None
            return {"ids": [row["id"] for row in rows], "pixels": pixels}
    """,
    "starts as None": """
        def produce(rows):
            pixels = None
            if any("image" in row for row in rows):
                pixels = [row.get("image") for row in rows]
            return {"ids": [row["id"] for row in rows], "pixels": pixels}
    """,
    "conditional store": """
        def produce(rows):
            out = {"ids": [row["id"] for row in rows]}
            if any("image" in row for row in rows):
                # one per row
                out["pixels"] = [row.get("image") for row in rows]
            return out
    """,
    "branch does more": """
        def produce(rows):
            out = {"ids": [row["id"] for row in rows]}
            if any("image" in row for row in rows):
                pixels = [row.get("image") for row in rows]
                out["pixels"] = pixels
            return out
    """,
    "update": """
        def produce(rows):
            out = {"ids": [row["id"] for row in rows]}
            if any("image" in row for row in rows):
                out.update(pixels=[row.get("image") for row in rows])
            return out
    """,
    "setdefault": """
        def produce(rows):
            out = {"ids": [row["id"] for row in rows]}
            if any("image" in row for row in rows):
                out.setdefault("pixels", [row.get("image") for row in rows])
            return out
    """,
    "pop": """
        def produce(rows):
            out = {"ids": [row["id"] for row in rows], "pixels": [row.get("image") for row in rows]}
            if not any("image" in row for row in rows):
                out.pop("pixels")
            return out
    """,
    "del of an empty column": """
        def produce(rows):
            out = {"ids": [row["id"] for row in rows], "pixels": [row.get("image") for row in rows]}
            if all(p is None for p in out["pixels"]):
                del out["pixels"]
            return out
    """,
    "splat of a choice": """
        def produce(rows):
            pixels = [row.get("image") for row in rows]
            return {"ids": [row["id"] for row in rows], **({"pixels": pixels} if any(pixels) else {})}
    """,
    "comprehension over keys": """
        def produce(rows):
            keys = ("id", "image")
            return {key: [row.get(key) for row in rows] for key in keys if any(key in row for row in rows)}
    """,
    "filter on columns": """
        def produce(rows):
            columns = {"ids": [row["id"] for row in rows], "pixels": [row.get("image") for row in rows]}
            return {key: values for key, values in columns.items() if any(v is not None for v in values)}
    """,
    "default of None": """
        def produce(rows):
            out = {"ids": [row["id"] for row in rows], "pixels": None}
            if any("image" in row for row in rows):
                out["pixels"] = [row.get("image") for row in rows]
            return out
    """,
    "collapses to an empty list": """
        def produce(rows):
            pixels = [row.get("image") for row in rows]
            return {"ids": [row["id"] for row in rows], "pixels": pixels if any(pixels) else []}
    """,
    "assigned to itself": """
        def produce(rows):
            pixels = [row.get("image") for row in rows]
            pixels = pixels if any(pixels) else None
            return {"ids": [row["id"] for row in rows], "pixels": pixels}
    """,
    "numpy asks": """
        def produce(rows):
            import numpy as xp
            pixels = [row.get("image") for row in rows]
            found = xp.any([each is not None for each in pixels])
            return {"ids": [row["id"] for row in rows], "pixels": pixels if found else None}
    """,
    "groups of rows": """
        def produce(rows):
            groups = [rows]
            pixels = [row.get("image") for group in groups for row in group]
            ids = [row["id"] for group in groups for row in group]
            return Conditions(ids=ids, pixels=pixels if any(pixels) else None)
    """,
    "some rows are left out by a filter": """
        def produce(rows):
            given = [{"id": ""}, *rows]
            ids = [row["id"] for row in given if row["id"]]
            pixels = [each.get("image") for each in given if each["id"]]
            return Conditions(ids=ids, pixels=pixels if any(pixels) else None)
    """,
    "empty on the other way": """
        def produce(rows):
            out = {"ids": [row["id"] for row in rows]}
            if any("image" in row for row in rows):
                out["pixels"] = [row.get("image") for row in rows]
            else:
                out["pixels"] = []
            return out
    """,
    "multiline": """
        def produce(rows):
            return Conditions(
                ids=[row["id"] for row in rows],
                pixels=(
                    [row.get("image") for row in rows]  # per row
                    if any("image" in row for row in rows)  # any image?
                    else None  # none
                ),
            )
    """,
}

UNSAFE = {
    "opened when a row needs it": """
        def produce(rows):
            out = {"ids": [row["id"] for row in rows]}
            for index, row in enumerate(rows):
                if "image" in row:
                    out.setdefault("pixels", [None] * len(rows))[index] = row["image"]
            return out
    """,
    "variable set on both sides": """
        def produce(rows):
            if "image" in rows[0]:
                pixels = [row["image"] for row in rows]
            else:
                pixels = None
            return {"ids": [row["id"] for row in rows], "pixels": pixels}
    """,
    "one line": """
        def produce(rows):
            out = {"ids": [row["id"] for row in rows]}
            if "image" in rows[0]: out["pixels"] = [row["image"] for row in rows]  # why
            return out
    """,
    "branches differ": """
        def produce(rows):
            out = {"ids": [row["id"] for row in rows]}
            if any("image" in row for row in rows):
                out["pixels"] = [row.get("image") for row in rows]
            else:
                out["texts"] = [row["id"] for row in rows]
            return out
    """,
    "displays in branches": """
        def produce(rows):
            ids = [row["id"] for row in rows]
            if any("image" in row for row in rows):
                out = {"ids": ids, "pixels": [row.get("image") for row in rows]}
            else:
                out = {
                    "ids": ids,  # always
                }
            return out
    """,
    "early return of a display": """
        def produce(rows):
            ids = [row["id"] for row in rows]
            if not any("image" in row for row in rows):
                return {"ids": ids}
            return {"ids": ids, "pixels": [row.get("image") for row in rows]}
    """,
    "early return of the mapping": """
        def produce(rows):
            out = {"ids": [row["id"] for row in rows]}
            if all("image" not in row for row in rows):
                return out
            out["pixels"] = [row.get("image") for row in rows]
            return out
    """,
    "early return beside a splat": """
        def produce(rows):
            base = {"ids": [row["id"] for row in rows]}
            if any("image" in row for row in rows):
                return {**base, "pixels": [row.get("image") for row in rows]}
            return base
    """,
    "constructors differ": """
        def produce(rows):
            ids = [row["id"] for row in rows]
            if any("image" in row for row in rows):
                return Conditions(ids=ids, pixels=[row.get("image") for row in rows])
            return Conditions(ids=ids)
    """,
    "update with a choice": """
        def produce(rows):
            out = {"ids": [row["id"] for row in rows]}
            out.update({"pixels": [row["image"] for row in rows]} if "image" in rows[0] else {})
            return out
    """,
    "loop over keys": """
        def produce(rows):
            out = {"ids": [row["id"] for row in rows]}
            for key in ("image", "video"):
                if key in rows[0]:
                    out[key] = [row[key] for row in rows]
            return out
    """,
    "loop over keys with continue": """
        KEYS = ("image", "video")
        def produce(rows):
            out = {"ids": [row["id"] for row in rows]}
            for key in KEYS:
                values = [row.get(key) for row in rows]
                if all(value is None for value in values):
                    continue
                out[key] = values
            return out
    """,
    "with a setting": """
        def produce(rows, config=None):
            out = {"ids": [row["id"] for row in rows]}
            if config is None and any("image" in row for row in rows):
                out["pixels"] = [row.get("image") for row in rows]
            return out
    """,
    "a walrus in the test": """
        def produce(rows):
            out = {"ids": [row["id"] for row in rows]}
            if any(pixels := [row.get("image") for row in rows]):
                out["pixels"] = pixels
            return out
    """,
    "under a second if": """
        def produce(rows, config=None):
            out = {"ids": [row["id"] for row in rows]}
            if any("image" in row for row in rows):
                if config is None:
                    out["pixels"] = [row.get("image") for row in rows]
            return out
    """,
    "in a loop over the rows": """
        def produce(rows):
            out = {"ids": [row["id"] for row in rows]}
            for row in rows:
                if "image" in row:
                    out["pixels"] = [each.get("image") for each in rows]
                    break
            return out
    """,
    "match": """
        def produce(rows):
            out = {"ids": [row["id"] for row in rows]}
            match any("image" in row for row in rows):
                case True:
                    out["pixels"] = [row.get("image") for row in rows]
            return out
    """,
    "the first row, read another way": """
        def produce(rows):
            out = {"ids": [row["id"] for row in rows]}
            if rows[0].get("image") is not None:
                out["pixels"] = [row["image"] for row in rows]
            return out
    """,
    "a chained assignment": """
        def produce(rows):
            out = {"ids": [row["id"] for row in rows]}
            if any("image" in row for row in rows):
                out["pixels"] = pixels = [row.get("image") for row in rows]
            return out
    """,
    "a tuple assignment": """
        def produce(rows):
            out = {"ids": [row["id"] for row in rows]}
            if any("image" in row for row in rows):
                out["pixels"], out["names"] = [row.get("image") for row in rows], [row["id"] for row in rows]
            return out
    """,
    "update with pairs": """
        def produce(rows):
            out = {"ids": [row["id"] for row in rows]}
            if any("image" in row for row in rows):
                out.update([("pixels", [row.get("image") for row in rows])])
            return out
    """,
    "a union is returned": """
        def produce(rows):
            out = {"ids": [row["id"] for row in rows]}
            if any("image" in row for row in rows):
                return out | {"pixels": [row.get("image") for row in rows]}
            return out
    """,
    "a copy with more is returned": """
        def produce(rows):
            out = {"ids": [row["id"] for row in rows]}
            if any("image" in row for row in rows):
                return dict(out, pixels=[row.get("image") for row in rows])
            return out
    """,
    "bound anew to a union": """
        def produce(rows):
            out = {"ids": [row["id"] for row in rows]}
            if any("image" in row for row in rows):
                out = out | {"pixels": [row.get("image") for row in rows]}
            return out
    """,
    "keys with a suffix": """
        def produce(rows):
            out = {"ids": [row["id"] for row in rows]}
            for key in ("pixel", "frame"):
                if any("image" in row for row in rows):
                    out[key + "s"] = [row.get("image") for row in rows]
            return out
    """,
    "keys that the caller lists": """
        def produce(rows, optional_keys=("image",)):
            out = {"ids": [row["id"] for row in rows]}
            for key in optional_keys:
                if any(key in row for row in rows):
                    out[key] = [row.get(key) for row in rows]
            return out
    """,
    "splat of optional keys": """
        def produce(rows):
            optional = {}
            if any("image" in row for row in rows):
                optional["pixels"] = [row.get("image") for row in rows]
            return Conditions(ids=[row["id"] for row in rows], **optional)
    """,
}

BY_HAND = {
    "cells that raise without the value": """
        def produce(rows):
            out = {"ids": [row["id"] for row in rows]}
            if all(row.get("image") for row in rows):
                out["pixels"] = [row["image"] if row["image"] else None for row in rows]
            return out
    """,
    "computed cells": """
        def produce(rows):
            out = {"ids": [row["id"] for row in rows]}
            if rows[0].get("image") is not None:
                out["pixels"] = [row.get("image").lower() for row in rows]
            return out
    """,
    "opened by hand when a row needs it": """
        def produce(rows):
            out = {"ids": [row["id"] for row in rows]}
            for index, row in enumerate(rows):
                if "image" in row:
                    if "pixels" not in out:
                        out["pixels"] = [None] * len(rows)
                    out["pixels"][index] = row["image"]
            return out
    """,
    "the first of several keys": """
        def produce(rows):
            out = {"ids": [row["id"] for row in rows]}
            for key in ("image", "video"):
                if any(key in row for row in rows):
                    out[key] = [row.get(key) for row in rows]
                    break
            return out
    """,
    "try": """
        def produce(rows):
            out = {"ids": [row["id"] for row in rows]}
            try:
                out["pixels"] = [row["image"] for row in rows]
            except KeyError:
                pass
            return out
    """,
    "the first row, if there is one": """
        def produce(rows):
            out = {"ids": [row["id"] for row in rows]}
            if rows and "image" in rows[0]:
                out["pixels"] = [row["image"] for row in rows]
            return out
    """,
    "the first row and a setting": """
        def produce(rows, wanted=True):
            out = {"ids": [row["id"] for row in rows]}
            if wanted and "image" in rows[0]:
                out["pixels"] = [row["image"] for row in rows]
            return out
    """,
    "the first row and an early return": """
        def produce(rows):
            out = {"ids": [row["id"] for row in rows]}
            if "image" not in rows[0]:
                return out
            out["pixels"] = [row["image"] for row in rows]
            return out
    """,
    "None in a handler": """
        def produce(rows):
            try:
                pixels = [row["image"] for row in rows]
            except KeyError:
                pixels = None
            return {"ids": [row["id"] for row in rows], "pixels": pixels}
    """,
    "appended to in the branch": """
        def produce(rows):
            out = {"ids": [row["id"] for row in rows]}
            if "image" in rows[0]:
                pixels = []
                for row in rows:
                    pixels.append(row["image"])
                out["pixels"] = pixels
            return out
    """,
    "cells that took None": """
        def produce(rows):
            out = {"ids": [row["id"] for row in rows]}
            if rows[0].get("image") is not None:
                out["pixels"] = [str(row.get("image")) for row in rows]
            return out
    """,
}

# Those of the forms above that raise at once on a later row, or give no sign that rows differ.
OPT_IN = {
    "variable set on both sides": "BP203",
    "one line": "BP203",
    "update with a choice": "BP203",
    "loop over keys": "BP203",
    "the first row, read another way": "BP203",
    "the first row, if there is one": "BP203",
    "the first row and a setting": "BP203",
    "the first row and an early return": "BP203",
    "appended to in the branch": "BP203",
    "keys that the caller lists": "BP204",
}

FILTERED = {
    "filtered list": """
        def produce(rows):
            out = {"ids": [row["id"] for row in rows]}
            pixels = [row["image"] for row in rows if "image" in row]
            if pixels:
                out["pixels"] = pixels
            return out
    """,
    "filtered append": """
        def produce(rows):
            pixels = []
            for row in rows:
                if "image" in row:
                    pixels.append(row["image"])
            return {"ids": [row["id"] for row in rows], "pixels": pixels if pixels else None}
    """,
}

QUIET = {
    "a key of the original is converted": """
        def f(data):
            tasks = data["task"]
            out = dict(data)
            if all(isinstance(task, str) for task in tasks):
                out["task"] = [task.strip() for task in tasks]
            return out
    """,
    "a key with a constant for its name is converted": """
        def f(transition):
            action = transition.get(Key.ACTION)
            transition["input_mask"] = transition["obs"] > 0
            if action is not None:
                transition[Key.ACTION] = action.clamp(0, 1)
            return transition
    """,
    "the parts of a message": """
        def f(item):
            if item.image is None:
                return {"type": "text", "prompt": item.text}
            return {"type": "image", "image": item.image, "prompt": item.text}
    """,
    "a request for each row": """
        def engine_request(row):
            if row.image is None:
                return {"prompt": row.ids}
            return {"prompt": row.ids, "image": row.image}
    """,
    "no rows in any group": """
        def f(groups):
            rows = [row for group in groups for row in group]
            if not rows:
                return Batch(tokens=[])
            return Batch(tokens=[row.tokens for row in rows], images=[row.image for row in rows])
    """,
    "a dict on one way and a tensor on the other": """
        def f(rows, rank):
            if rank == 0:
                if any(row.quantized for row in rows):
                    full = {"tokens": [row.tokens for row in rows]}
                else:
                    full = torch.empty(3)
            return full
    """,
    "steps within each row": """
        def f(latents, steps):
            logps = []
            for i in range(steps):
                latents, logp = denoise(latents, i)
                if logp is not None:
                    logps.append(logp)
            return Segment(logp=torch.stack(logps, dim=1).float() if logps else None)
    """,
    "appended to under a setting": """
        def f(self, rows):
            logps = []
            for row in rows:
                if self.native:
                    if row.logp is None:
                        logps.append(zeros)
                    else:
                        logps.append(row.logp)
            return {"log_probs": torch.cat(logps) if logps else None}
    """,
    "one observation's cameras": """
        def f(obs):
            out, pixels = {}, []
            for obs_key in obs:
                if obs_key.startswith("rgb"):
                    pixels.append(obs[obs_key])
            if pixels:
                out["pixels"] = np.concatenate(pixels)
            return out
    """,
    "a count for a sampler": """
        def f(sample):
            out = {"prompt": sample.prompt, "image": sample.image}
            if sample.repeats > 1:
                out["num_outputs_per_prompt"] = sample.repeats
            return out
    """,
    "a request that is built": """
        def build_request(rows):
            out = {"prompts": [r.prompt for r in rows]}
            if any(r.image for r in rows):
                out["images"] = [r.image for r in rows]
            return out
    """,
    "a request known by its keys": """
        def f(rows):
            out = {"model": "m", "prompts": [r.prompt for r in rows]}
            if any(r.image for r in rows):
                out["images"] = [r.image for r in rows]
            return out
    """,
    "overrides a default": """
        def f(rows):
            images = [r.image for r in rows]
            return {"images": ["blank"] * len(rows), **({"images": images} if any(images) else {})}
    """,
    "a default follows": """
        def f(rows):
            out = {}
            if any(r.image for r in rows):
                out["images"] = [r.image for r in rows]
            if "images" not in out:
                out["images"] = ["blank"] * len(rows)
            return out
    """,
    "a check that gives up at a bad row": """
        def f(rows):
            for r in rows:
                if not r.tokens:
                    return {"valid": False}
            return {"valid": True, "tokens": [r.tokens for r in rows]}
    """,
    "the only member of a set": """
        def merge(parts):
            steps = {part.step for part in parts if part.step is not None}
            step = next(iter(steps), None)
            if step is not None:
                return Source(step=step)
            return Source(origin=[part.origin for part in parts])
    """,
    "kwargs": """
        def f(rows, model):
            extra = {}
            if any(r.image for r in rows):
                extra["images"] = [r.image for r in rows]
            return model(**extra)
    """,
    "metrics": """
        def f(rows):
            metrics = {}
            if any(r.cost for r in rows):
                metrics["costs"] = [r.cost for r in rows]
            return metrics
    """,
    "mean": """
        def f(rows):
            out = {}
            if any(r.cost for r in rows):
                out["cost"] = sum(r.cost for r in rows) / len(rows)
            return out
    """,
    "request": """
        def f(rows, session):
            data = {"prompts": [r.prompt for r in rows]}
            if any(r.image for r in rows):
                data["images"] = [r.image for r in rows]
            return session.post("u", json=data)
    """,
    "config": """
        def f(self, rows):
            out = {}
            if self.config.images:
                out["images"] = [r.image for r in rows]
            return out
    """,
    "cell": """
        def f(samples):
            rows = []
            for sample in samples:
                info = {}
                if any(m.tool for m in sample.messages):
                    info["tools"] = [m.tool for m in sample.messages]
                rows.append({"prompt": sample.prompt, "extra": info})
            return rows
    """,
    "empty": """
        def f(rows):
            if not rows:
                return {}
            return {"ids": [r.id for r in rows]}
    """,
    "processor": """
        def f(rows, processor):
            images = [r.image for r in rows]
            return processor(images=images if any(images) else None)
    """,
    "config to_dict": """
        class SamplingParams:
            max_tokens: int | None = None
            def to_dict(self):
                return {k: v for k, v in vars(self).items() if v is not None}
    """,
    "raise": """
        def f(rows):
            out = {}
            if all(r.image for r in rows):
                out["images"] = [r.image for r in rows]
            else:
                raise ValueError
            return out
    """,
    "dataset setting": """
        class Prompts(Dataset):
            def __getitem__(self, index):
                item = {"prompt": self.rows[index]}
                if self.return_raw:
                    item["raw"] = self.rows[index]
                return item
    """,
}
