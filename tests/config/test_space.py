import json
import re

import optuna
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raydebias import InputError
from raydebias.config.document import MAX_BYTES, Document, shipped_spaces
from raydebias.config.planner import make_plan
from raydebias.config.ranges import corners, searched_keys
from raydebias.config.sections import SECTIONS, TrainSpec
from raydebias.learners.registry import find_learner
from raydebias.methods.registry import BUILT_IN, find_method
from raydebias.search.study import draw_config
from raydebias.trials.resolve import MethodCatalog


@pytest.fixture
def plan(tmp_path):
    def of(text, *overrides):
        (tmp_path / "space.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        document = Document.read(tmp_path / "space.yaml")
        document.override(overrides)
        return make_plan(document, MethodCatalog())

    return of


def check_draws(study, seed=0):
    trial = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed)).ask()
    for config in (draw_config(trial, study.tree), *corners(study.tree)):
        params = dict(config)
        train = params.pop("train")
        assert TrainSpec(**train).model_dump() == train
        assert find_learner(study.method).Config(**params).model_dump() == params


def test_exponents_are_numbers_everywhere(plan):
    made = plan("methods: [erm]\ntrain: {lr: 1e-3, weight_decay: {low: 1e-4, high: 1e-2}}", "proxy.lr=1e-2")
    train = made.studies[0].tree["train"]
    assert (train["lr"], train["weight_decay"]["low"], made.studies[0].proxy.lr) == (0.001, 0.0001, 0.01)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("methods:\n  erm: {}\n  erm: {}", r"space.yaml:3: .*duplicate"),
        ("methods:\n\term: {}", r"space.yaml:2: .*tab"),
        ("methods:\n  meta_mixup:\n    gama: 0.8", r":3: methods.meta_mixup.gama: .*'gamma'"),
        ("methods:\n  metamixup:", r":2: methods.metamixup: .*'meta_mixup'"),
        ("methods: [erm]\ntrain:\n  lr: {min: 0.1, max: 1}", r":3: train.lr: .*\{low:"),
        ("methods: [erm]\ntrain:\n  lr: {values: [0.1]}", r"\{choices:"),
        ("methods: [erm]\ntrain:\n  lr: loguniform(1e-4, 1e-2)", r"\{low:"),
        ("methods: [erm]\ntrain:\n  lr: {low: 1, high: 0.1}", "above"),
        ("methods: [erm]\ntrain:\n  weight_decay: {low: 0, high: 1, log: true}", "above 0"),
        ("methods:\n  meta_mixup:\n    gamma: {low: 0.5, high: 1.5}", "gamma.high: .*less than 1"),
        ("methods: [erm]\ndata: {bias_ratio: 99}", "0.99"),
        ("methods: [erm]\nmatrix:\n  data.bias_ratio: [0.9, 0.01]", r":3: .*0.99"),
        ("methods: [erm]\ndata: {bias_ratio: {low: 0.9, high: 1}}", "matrix"),
        ("methods: [erm]\ndata: {source: coloured-mnist}", "'colored-mnist'"),
        ("methods: [erm]\nmodel: {backbone: resnet18, frozen: true}", "pretrained"),
        ("methods: [erm]\nmodel: {backbone: restnet18}", "'resnet18'"),
        ("methods: [erm]\n# caf\xe9".encode("latin-1"), "not UTF-8"),
        ("methods: [erm]\ndata:\n  seed:\xa01", ":3: .*no-break space"),
        ("", "sections"),
        ("#" * MAX_BYTES + "\n", "limit"),
        ("a: " + "[" * 5000, "limit of 24"),
        ("a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(20)), "20,000"),
        ("a: &a [*a]", "itself"),
        (f"methods: [erm]\nmatrix: {{data.seed: {list(range(40))}, proxy.seed: {list(range(40))}}}", "1,000 studies"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_fault_is_named(plan, text, expected):
    with pytest.raises(InputError, match=expected):
        plan(text)


def test_faults_come_together_each_with_its_line(plan):
    with pytest.raises(InputError) as caught:
        plan("serch: {}\nmethods:\n  erm:\n    train: {epochs: -1}\n  selecmix:\n    q: 2\n", "train.lr=fast")
    places = [line.split(": ")[0].rpartition("/")[2] for line in str(caught.value).splitlines()]
    assert places == ["--set", "space.yaml:1", "space.yaml:4", "space.yaml:6"]


def test_set_replaces_a_value_and_the_methods_overrides_of_it(plan):
    text = "methods: {erm: {train: {lr: 0.5, epochs: 7}}, a.b: {method: jtt}}\nmatrix: {data.bias_ratio: [0.9, 0.95]}"
    erm, other = plan(text, "train.lr=1e-3", "matrix={data.bias_ratio: [0.99]}", "methods.a.b.upweight=2").studies
    assert (erm.tree["train"]["lr"], erm.tree["train"]["epochs"], erm.data.bias_ratio) == (0.001, 7, 0.99)
    assert other.tree["upweight"] == 2


def test_paths_start_from_the_file_or_from_the_current_folder(plan, tmp_path, monkeypatch):
    (elsewhere := tmp_path / "else where").mkdir()
    monkeypatch.chdir(elsewhere)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    text = "methods: [erm]\ndata: {root: ./data}"
    assert plan(text).studies[0].data.folder == tmp_path / "data"
    assert plan(text, "data.root=my data #1").studies[0].data.folder == elsewhere / "my data #1"
    assert plan("methods: [erm]").studies[0].data.folder == tmp_path / "home" / "data"


@pytest.mark.parametrize("name", shipped_spaces())
def test_a_shipped_space_is_valid_however_it_was_saved(plan, name):
    text = shipped_spaces()[name].read_text(encoding="utf-8").replace("source:  #", "source: bar  #")
    clean = plan(text)
    assert "erm" in {study.method for study in clean.studies}
    for study in {study.label: study for study in clean.studies}.values():
        check_draws(study)
    untidy = "\ufeff---\r\n# Zoë's café, 色\r\n\r\n" + text.replace("\n", "  \r\n").rstrip()
    assert plan(untidy) == clean
    assert plan(text.encode("utf-16")) == clean


def test_a_tab_may_stand_wherever_it_does_not_indent(plan):
    assert plan("methods:\t# Which\n\t# ones\n  erm:\t{}\t\ndata: {seed:\t1}\t# Any\n") == plan(
        "methods: [erm]\ndata: {seed: 1}"
    )


def test_the_papers_space_searches_what_it_promises(plan):
    studies = plan(shipped_spaces()["meta_mixup"].read_text(encoding="utf-8")).studies
    assert {"gamma", "zeta", "mixing.alpha", "pairs.temperature", "pairs.q"} <= {*searched_keys(studies[-1].tree)}
    assert [study.label for study in studies if study.tree.get("zeta") == 0] == ["reweighting"] * 3
    assert {study.data.bias_ratio for study in studies} == {0.95, 0.98, 0.99}


WORDS = st.sampled_from(
    sorted(
        {*SECTIONS, "methods", "matrix", "method", "low", "high", "log", "step", "choices", "kind", "beta", "auto"}
        | {"erm", "meta_mixup", "selecmix", "mixing", "gamma", "pairs", "data.bias_ratio", "train.lr", "lr", "epochs"}
    )
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-5, 300) | st.floats() | WORDS | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=8,
)


def check_is_clear(error):
    """It begins with the fault's place, gives a reason, and shows nothing of the libraries that found it."""
    message = str(error)
    assert re.match(r"(.*space\.yaml(:\d+)?|--set)[: ].*\w", message, re.DOTALL), message
    assert not re.search(r"Traceback|pydantic|ruamel|validation error|<class |object at 0x", message), message


@given(st.binary(max_size=40) | st.text("ab:- \n[]{}&*!|>'\"#,?%1e.\t", max_size=40))
def test_any_text_gives_a_plan_or_a_clear_error(plan, text):
    try:
        studies = plan(text).studies
    except InputError as error:
        check_is_clear(error)
    else:
        assert studies


@given(st.lists(st.tuples(st.lists(WORDS, min_size=1, max_size=3), VALUES), min_size=1, max_size=2))
def test_any_override_gives_a_plan_or_a_clear_error(plan, pairs):
    overrides = [f"{'.'.join(key)}={json.dumps(value)}" for key, value in pairs]
    try:
        studies = plan("methods: [meta_mixup]", *overrides).studies
    except InputError as error:
        check_is_clear(error)
    else:
        assert studies
        for study in studies:
            check_draws(study)


NUMERIC = [
    (name, prefix + field)
    for name in BUILT_IN
    for prefix, model in (("", find_method(name).Config), *[("train.", TrainSpec)] * (name == "erm"))
    for field, info in model.model_fields.items()
    if info.annotation in (int, float)
]
BOUND = st.integers(0, 50) | st.floats(0, 1) | st.floats(0, 100)


@settings(max_examples=400)
@given(st.sampled_from(NUMERIC), st.tuples(BOUND, BOUND), st.booleans(), st.none() | BOUND, st.integers(0, 99))
def test_every_draw_from_an_accepted_range_is_a_valid_config(plan, place, bounds, log, step, seed):
    name, key = place
    bounds = {"low": min(bounds), "high": max(bounds), "log": log and step is None, "step": step}
    try:
        study = plan(f"methods: [{name}]", f"methods.{name}.{key}={json.dumps(bounds)}").studies[0]
    except InputError as error:
        assert key in str(error)
    else:
        check_draws(study, seed)


def test_a_kind_that_is_set_takes_the_old_kinds_keys_with_it():
    def mixings(*overrides):
        document = Document.of({"methods": {"meta_mixup": {"mixing": {"kind": "uniform", "upper": 0.5}}}})
        document.override(overrides)
        return [study.tree["mixing"] for study in make_plan(document, MethodCatalog()).studies]

    kind = "methods.meta_mixup.mixing.kind"
    (beta,) = mixings("methods.meta_mixup.mixing.alpha=2", f"{kind}=beta")
    assert (beta["kind"], beta["alpha"]) == ("beta", 2)
    uniform, beta = mixings(f"matrix.{kind}=[uniform, beta]")
    assert uniform["upper"] == 0.5 and "upper" not in beta
    with pytest.raises(InputError, match=r"mixing\.upper: unknown key"):
        mixings("methods.meta_mixup.mixing.upper=0.7", f"{kind}=beta")


def test_a_benchmarks_name_is_never_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pacs").mkdir()
    assert Document.of({"data": {"source": "pacs"}}).tree["data"]["source"] == "pacs"
    assert Document.of({"data": {"source": "./pacs"}}).tree["data"]["source"] == str(tmp_path / "pacs")
