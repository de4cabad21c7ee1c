"""A declaration is obeyed or refused, by every operation and checker."""

import dataclasses
import gc
import pickle
import warnings
import weakref
from typing import Annotated, NamedTuple, NewType, Optional, TypedDict

import attrs
import pytest
import torch
from beartype.vale import Is
from jaxtyping import Float, Int
from rollouts import refused
from torch import Tensor, ones
from typing_extensions import NotRequired

from batchpact.contracts import (
    ContractError,
    ContractWarning,
    Fill,
    Padded,
    Ragged,
    Reduced,
    RowIds,
    Rows,
    Schema,
    Shared,
    check,
    check_shards,
    checked,
    collate,
    concat,
    describe,
    pad_to_multiple,
    ragged,
    select,
    split,
)
from batchpact.contracts.batch import recipe, rules
from batchpact.contracts.replay import PrioritizedBuffer


def call_checked(batch, schema=None, fields=None):
    @checked
    def f(batch: Annotated[object, Schema(schema, fields)] if schema or fields else type(batch)): ...

    f(batch)


USES = {
    "concat": lambda batch, **given: concat([batch, batch], **given),
    "select": lambda batch, **given: select(batch, [0], **given),
    "split": lambda batch, **given: split(batch, 2, **given),
    "pad": lambda batch, **given: pad_to_multiple(batch, 3, **given),
    "describe": describe,
    "check_shards": lambda batch, **given: check_shards([batch, batch], **given),
    "check": lambda batch, schema=None, fields=None: check(batch, schema, fields=fields),
    "checked": call_checked,
    "buffer": lambda batch, **given: PrioritizedBuffer(4, **given).add(batch),
}


def refused_by_all(batch, kind, path, match, **given):
    for name, use in USES.items():
        with pytest.raises(ContractError, match=match) as caught:
            use(batch, **given)
        assert (caught.value.kind, caught.value.path.removeprefix("batch.")) == (kind, path), name


def record(hint, *default):
    return dataclasses.make_dataclass("Batch", [("x", Tensor), ("y", hint, *default)])


MISPLACED = [
    Shared(),
    Shared,
    Optional[Shared],  # noqa: UP045
    list[Shared()],
    Annotated[Tensor, Shared],
    Annotated[Tensor, [Padded(1), Fill(0)]],
    list[Annotated[Tensor, Shared()]],
    list[Annotated[str, RowIds()]] | None,
    list[Annotated[Tensor, Rows()]],
    list[dict[str, Annotated[float, Reduced("sum")]]],
    dict[str, list[Annotated[Tensor, Padded(1)]]],
    dict[Annotated[str, Shared()], Tensor],
    tuple[Annotated[Tensor, Shared()], Tensor],
    tuple[Annotated[Tensor, Padded(1)], ...],
    set[Annotated[int, Fill(0)]],
    Annotated[dict, Schema(fields={"z": Shared()})],
]


@pytest.mark.parametrize("hint", MISPLACED, ids=repr)
def test_a_marker_that_would_declare_nothing_is_refused(hint):
    cls = record(hint)
    refused_by_all(cls(ones(2), ones(2)), "declaration", "y", "cannot be obeyed")
    schema = type("Columns", (), {"__annotations__": {"y": hint}})
    refused_by_all({"x": ones(2), "y": ones(2)}, "declaration", "y", "cannot be obeyed", schema=schema)
    with pytest.raises(ContractError, match="cannot be obeyed"):
        collate([{"x": ones(2), "y": ones(2)}], schema=cls)


def test_a_marker_as_the_default_of_a_field_is_refused():
    class Tuple(NamedTuple):
        x: Tensor
        y: Tensor = Shared()

    class Plain:
        y: Tensor = Shared()

    class Typed(TypedDict):
        y: Tensor = Shared()

    @attrs.define
    class Attrs:
        x: Tensor
        y: Tensor = Shared()  # noqa: RUF009

    defaults = [{"default": Shared()}, {"default": Shared}, {"default_factory": Shared}]
    for cls in [Tuple, Attrs, *(record(Tensor, dataclasses.field(**default)) for default in defaults)]:
        refused_by_all(cls(ones(2), ones(2)), "declaration", "y", r"Annotated\[Tensor, Shared\(\)\]")
    for schema in (Plain, Typed):
        refused_by_all({"y": ones(2)}, "declaration", "y", "is the default", schema=schema)


def test_a_nested_class_whose_only_marker_is_misplaced_is_refused():
    @dataclasses.dataclass
    class Timing:
        seconds: float = Reduced("max")

    refused_by_all(record(Timing)(ones(2), Timing(1.0)), "declaration", "y.seconds", "is the default")


def test_a_misplaced_marker_of_a_function_is_refused():
    def as_type(x: Ragged(1)): ...
    def as_item(x: list[Ragged(1)]): ...
    def as_default(x: Tensor = Ragged(1)): ...  # noqa: B008
    def as_bare_default(x=Shared): ...
    def as_result(x) -> Shared(): ...

    for function in (as_type, as_item, as_default, as_bare_default, as_result):
        with refused("cannot be obeyed", "return" if function is as_result else "x"):
            checked(function)(ones(2))
    with refused("cannot be obeyed", ""):
        check(ones(2), Shared())


def test_a_marker_may_be_a_value():
    @dataclasses.dataclass
    class Options:
        pad: Padded = Padded(1)  # noqa: RUF009

    @checked
    def f(options: Options, fill: Fill, pad: Padded = Padded(1)): ...  # noqa: B008

    f(Options(), Fill(0))
    assert concat([{"x": ones(1), "options": Options()}] * 2)["options"] == Options()


def test_ragged_holds_for_each_item():
    jagged, item = ragged.pack([ones(1), ones(2)], dim=1), Annotated[Tensor, Ragged(1)]
    other_axis = ragged.pack([ones(3, 1), ones(3, 2)], dim=2)
    for hint, kind in [(list[item], list), (tuple[item, item], tuple)]:
        cls = record(hint)
        assert len(check(concat([cls(ones(2), kind([jagged, jagged]))] * 2)).x) == 4
        refused_by_all(cls(ones(2), kind([jagged, other_axis])), "ragged", "y[1]", "ragged")


def test_a_marker_in_a_new_type_or_an_inner_schema_is_obeyed():
    class Inner:
        sigmas: Annotated[Tensor, Shared()]

    sigmas = NewType("sigmas", Annotated[Tensor, Shared()])
    assert len(select(record(sigmas)(ones(2), ones(2)), [0]).y) == 2
    batch = record(Annotated[dict, Schema(Inner)])(ones(2), {"sigmas": ones(2)})
    assert len(check(select(batch, [0])).y["sigmas"]) == 2


def warnings_of(*calls):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for call in calls:
            call()
    assert all(each.category is ContractWarning and each.filename == __file__ for each in caught)
    return [str(each.message) for each in caught]


@pytest.mark.parametrize("name", USES)
def test_a_path_that_nearly_matches_warns_once_and_names_the_key(name):
    def call():
        USES[name]({"x": ones(2), f"{name}_sigmas": ones(2)}, fields={f"{name}_sigma": Shared()})

    [message] = warnings_of(call, call)
    assert message.startswith(f"{name}_sigma:")
    assert f"'{name}_sigmas'" in message


def test_collate_warns_of_a_near_miss_that_it_fills():
    [message] = warnings_of(lambda: collate([{"picture": "a"}], fields={"pictures": Fill(None)}))
    assert "'picture'" in message


BATCH = {
    **dict.fromkeys(["loss_mask", "old_log_probs", "reward_1", "rewards", "ids", "pixel_values"], ones(2)),
    "timing": {"generate": 1.0},
    "sampling": {"sigmas": ones(2)},
    "empty": {},
}


@pytest.mark.parametrize(
    ("path", "key"),
    [
        ("loss_maks", "loss_mask"),
        ("LossMask", "loss_mask"),
        ("old_logprob", "old_log_probs"),
        ("*_maks", "loss_mask"),
        ("timng.*", "timing"),
        ("timing/generate", "timing.generate"),
        ("timing.generat", "timing.generate"),
        ("sigmas", "sampling.sigmas"),
        *((path, None) for path in ["ref_log_probs", "reward_2", "idx", "pixel_values_videos", "images"]),
        *((path, None) for path in ["timing.update", "empty.*", "pixel_values_*", "other.sigmas", "*_video"]),
    ],
)
def test_what_is_near(path, key):
    messages = warnings_of(lambda: describe(BATCH, fields={path: Shared()}))
    assert [repr(key) in message for message in messages] == [True] * bool(key)


def test_an_optional_field_beside_its_look_alike_is_no_slip():
    class Columns(TypedDict):
        image: Tensor
        images: NotRequired[Tensor]

    batch = {"image": ones(2)}
    assert not warnings_of(
        lambda: concat([batch], fields={"image": Rows(), "images": Rows()}),
        lambda: concat([batch], schema=Columns, fields={"images": Rows()}),
        lambda: concat([(batch, {"images": ones(2)})], fields={"images": Rows()}),
        lambda: concat([{"image": batch}], fields={"image.image": Rows(), "images.*": Rows()}),
    )


def test_a_warm_call_neither_compiles_nor_searches(monkeypatch):
    def call():
        fields = {"x": Annotated[Float[Tensor, "b t"] | None, Padded(1)], "absent": list[str]}
        concat([{"x": ones(1, 2)}], fields=fields)

    call()
    monkeypatch.delattr(rules, "near_misses")
    monkeypatch.delattr(recipe, "resolve_markings")
    call()


def test_an_annotation_in_fields_gives_its_markers():
    fields = {"x": Annotated[Int[Tensor, "b t"], Padded(1, -1)], "absent": Float[Tensor, " b"]}
    shards = [{"x": ones(1, n).long()} for n in (1, 2)]
    assert check(concat(shards, fields=fields), fields=fields)["x"].tolist() == [[1, -1], [1, 1]]
    assert collate([{"x": [1]}, {"x": [1, 1]}], fields=fields)["x"].tolist() == [[1, -1], [1, 1]]
    assert collate([{"x": 1}], fields={"x": Float[Tensor, " b"]})["x"].dtype == torch.float32


@pytest.mark.parametrize("pattern", ["y", "y*", "inner.y"])
def test_an_annotation_in_fields_holds_dtype_and_shape(pattern):
    fields, path = {pattern: Float[Tensor, "b 3"]}, pattern.rstrip("*")
    for y, kind in [(ones(2, 3).long(), "dtype"), (ones(2, 4), "shape")]:
        batch = {"inner": {"y": y}} if "." in path else {"y": y}
        refused_by_all(batch, kind, path, "Float", fields=fields)


@pytest.mark.parametrize("hint", [Int[Tensor, "3 b t"], Annotated[Int[Tensor, "3 n t"], Rows("n")]])
def test_an_annotation_in_fields_places_the_rows(hint):
    assert select({"x": ones(3, 3, 3).long()}, [0], fields={"x": hint})["x"].shape == (3, 1, 3)


def test_annotations_in_fields_share_their_names_with_the_schema_and_win_over_it():
    class Columns(TypedDict):
        x: Float[Tensor, "b t"]
        y: Annotated[Int[Tensor, " n"], Shared()]

    given = {"schema": Columns, "fields": {"y": Float[Tensor, " t"]}}
    for use in USES.values():
        use({"x": ones(2, 3), "y": ones(3)}, **given)
    refused_by_all({"x": ones(2, 3), "y": ones(4)}, "shape", "y", "t is 3", **given)


def test_only_checkers_hold_the_rest_of_an_annotation():
    fields = {"x": Annotated[Float[Tensor, " b"], Is[lambda x: bool((x > 1).all())]], "names": list[str]}

    @checked
    def f(batch: Annotated[dict, Schema(fields=fields)], weights: Float[Tensor, " b"]): ...

    concat([{"x": ones(2), "names": [1, 2]}], fields=fields)
    for batch, path in [
        ({"x": ones(2)}, "batch.x"),
        ({"names": [1]}, "batch.names[0]"),
        ({"x": 2 * ones(3)}, "weights"),
    ]:
        with refused(None, path):
            f(batch, ones(2))


def test_an_annotation_in_fields_survives_pickle_and_keeps_no_class_alive():
    buffer = pickle.loads(pickle.dumps(PrioritizedBuffer(4, fields={"x": Float[Tensor, "b 3"]})))
    with pytest.raises(ContractError, match="must be 3"):
        buffer.add({"x": ones(2, 4)})
    cls = record(Annotated[Tensor, Shared()])
    assert len(select({"a": {"x": ones(2), "y": ones(2)}}, [0], fields={"a": cls})["a"]["y"]) == 2
    reference = weakref.ref(cls)
    del cls
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("path", ["extra.score", "extra.*"])
def test_a_path_into_the_cells_of_a_list_is_warned_of(path):
    with pytest.warns(ContractWarning, match="the cells of 'extra' are not opened"):
        select({"extra": [{"score": 1.0}]}, [0], fields={path: Shared()})


def test_so_is_one_into_the_cells_that_collate_keeps():
    with pytest.warns(ContractWarning, match="the cells of 'kept' are not opened"):
        collate([{"kept": {"score": 1.0}}], fields={"kept": Fill(None), "kept.score": Shared()})
