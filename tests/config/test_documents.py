"""Files and mappings to a plain tree: formats, references and limits."""

import json
import sys

import pytest
from omegaconf import OmegaConf

from ravine._config.documents import load_document
from ravine._config.tree import Unreadable, readable


@pytest.fixture
def load(tmp_path):
    def load_text(text, suffix=".yaml"):
        path = tmp_path / f"config{suffix}"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_document(path)

    return load_text


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        (".yaml", "a:\n  b: [1, 2]\n"),
        (".YML", "---\na:\n  b: !!python/tuple [1, 2]\n---\n"),
        (".yaml", "a:\n  <<: {b: 0}\n  b: [1, 2]\n"),
        (".toml", "[a]\nb = [1, 2,]\n"),
        (".json", '{\n\t"a": {"b": [1, 2]}\n}'),
    ],
)
def test_reads_each_format_also_as_windows_saves_it(load, suffix, text):
    assert load(text, suffix) == load("\ufeff" + text.replace("\n", "\r\n"), suffix) == {"a": {"b": [1, 2]}}


@pytest.mark.parametrize(
    ("suffix", "text", "message"),
    [
        (".yaml", "a: 1\n\tb: 2", r"config\.yaml.*line 2.*That line is '\\tb: 2'"),
        (".toml", "a = 1\nb = True", r"config\.toml.*line 2"),
        (".json", '{"a": 1,\n}', r"config\.json.*line 2"),
        (".yaml", "", "holds no settings"),
        (".json", "[1]", "holds no settings"),
        (".yaml", "a: 1\n---\na: 2", "2 YAML documents"),
        (".yaml", "a: 1".encode("utf-16"), "Save it as UTF-8"),
        (".py", "a = 1", "must end in"),
    ],
)
def test_a_broken_file_is_named_with_its_fault(load, suffix, text, message):
    with pytest.raises(ValueError, match=message):
        load(text, suffix)


def test_tags_run_no_code(load, tmp_path):
    document = load(f"a: !!python/object/apply:os.mkdir ['{tmp_path}/made']\nb: !!python/module:this\n")
    assert all(isinstance(value, Unreadable) for value in document.values())
    assert not (tmp_path / "made").exists()
    assert "this" not in sys.modules


@pytest.mark.parametrize(("suffix", "text"), [(".yaml", "a: 1\na: 2"), (".json", '{"a": 1, "a": 2}')])
def test_a_key_with_two_values_is_unreadable(load, suffix, text):
    with pytest.raises(ValueError, match="a: it is given twice"):
        readable(load(text, suffix), ())


def test_references_resolve_as_in_omegaconf():
    config = {
        "size": "small",
        "rates": {"small": 1e-3, "list": [1, {"x": 2}]},
        "copy": "${rates}",
        "section": {
            "plain": "${rates.small}",
            "nested": "${rates.${size}}",
            "indexed": "${rates.list[1].x}",
            "through": "${copy.list.0}",
            "sibling": "${.plain}",
            "own": "${section.plain}",
            "outer": "${..size}",
            "text": "run-${size}-${rates.list[0]}",
        },
    }
    expected = OmegaConf.to_container(OmegaConf.create(config), resolve=True)
    assert load_document(config) == load_document(OmegaConf.create(config)) == expected


def test_a_part_of_an_omegaconf_config_sees_the_whole():
    config = OmegaConf.create({"rate": 0.5, "missing": "???", "optimizer": {"lr": "${rate}"}})
    assert load_document(config.optimizer) == {"lr": 0.5}


@pytest.mark.parametrize("wrap", [dict, OmegaConf.create])
@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("${oc.env:HOME}", "calls a resolver"),
        ("${nowhere}", "nowhere} is not a key"),
        ("${b}", "in a circle"),
    ],
)
def test_a_bad_reference_matters_only_where_it_is_read(wrap, value, message):
    document = load_document(wrap({"a": value, "b": "${a}", "c": 1}))
    assert document["c"] == 1
    with pytest.raises(ValueError, match=message):
        readable(document["a"], ("a",))


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


def test_the_limits_are_exact(load):
    for suffix in (".json", ".yaml"):
        assert load(json.dumps(nested(32)), suffix) == nested(32)
        with pytest.raises(ValueError, match="nested over 32"):
            load(json.dumps(nested(33)), suffix)
    assert load(".".join("a" * 32) + " = 1", ".toml") == nested(32)
    assert load("a: 1 #".ljust(2**20)) == {"a": 1}
    with pytest.raises(ValueError, match="over 1 MB"):
        load("a: 1 #".ljust(2**20 + 1))


def doubling(first, line):
    return "\n".join([first, *(line.replace("N", str(n + 1)).replace("P", str(n)) for n in range(28))])


@pytest.mark.parametrize(
    ("suffix", "text", "message"),
    [
        (".yaml", "a: " + "[" * 400_000, "nested over 32"),
        (".json", "[" * 400_000, "nested over 32"),
        (".toml", "a = " + "[" * 400_000, "nested over 32"),
        (".toml", "a." * 400_000 + "a = 1", "nested over 32"),
        (".yaml", "a: &a [*a]", "contains itself|recursive"),
        (".yaml", doubling("k0: &k0 [x]", "kN: &kN [*kP, *kP]"), "aliases"),
        (".yaml", doubling("k0: &k0 {x: 1}", "kN: &kN {<<: [*kP, *kP]}"), "aliases"),
        (".yaml", doubling("k0: [x]", "kN: ['${kP}', '${kP}']"), "references"),
        (".yaml", doubling("k0: xx", "kN: ${kP}${kP}"), "references"),
    ],
    ids=range(9),
)
def test_a_file_past_the_limits_is_refused(load, suffix, text, message):
    with pytest.raises(ValueError, match=message):
        load(text, suffix)


def test_a_mapping_past_the_limits_is_refused():
    circular, shared = {}, [1]
    circular["self"] = circular
    for _ in range(30):
        shared = [shared, shared]
    with pytest.raises(ValueError, match="contains itself"):
        load_document(circular)
    with pytest.raises(ValueError, match="too large"):
        load_document({"a": shared})


@pytest.mark.parametrize(
    ("name", "text"),
    [("c.yaml", "# pasted\noptim:\xa0lion\nseed: 1\n"), ("c.toml", '# pasted\noptimizer_type =\xa0"Lion"\n')],
)
def test_a_no_break_space_that_spoils_the_syntax_is_named(tmp_path, name, text):
    (tmp_path / name).write_text(text, encoding="utf-8")
    with pytest.raises(ValueError, match="Line 2 holds a no-break space"):
        load_document(tmp_path / name)
