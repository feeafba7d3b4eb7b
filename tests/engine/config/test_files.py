import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from trialyard.core.errors import InputError
from trialyard.engine.config.files import MAX_BYTES, MAX_DEPTH, Findings, read_document


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")

    def read(content, name="space.yml", findings=None, **options):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_document(folder / name, findings or Findings(name), **options)

    return read


def test_space_values_follow_yaml_1_2(read):
    values = read("[1e-3, 2E5, -.5, 010, 1_000, 0x10, no, off, true, ~, 2024-01-01, 1:30, '7']")
    assert values == [
        0.001,
        2e5,
        -0.5,
        10,
        1000,
        16,
        "no",
        "off",
        True,
        None,
        "2024-01-01",
        "1:30",
        "7",
    ]


def test_settings_keep_their_old_booleans(read):
    text = "a: {useActiveGpu: no, name: 'no', kappa: 1e-3}\nsearch_space: {x: [no, yes]}"
    assert read(text, is_config=True) == {
        "a": {"useActiveGpu": False, "name": "no", "kappa": 0.001},
        "search_space": {"x": ["no", "yes"]},
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("name", ["space.json", "space.yml"])
def test_encodings_and_line_ends(read, encoding, newline, name):
    text = '{\n\t"é": [1]\n}\n' if name == "space.json" else "é:\n  - 1\n"
    findings = Findings(name)
    assert read(text.replace("\n", newline).encode(encoding), name, findings) == {"é": [1]}
    named = [warning.rpartition("read as ")[2] for warning in findings.warnings]
    assert named == ([] if "utf-8" in encoding else [encoding])


def test_json_that_nni_forgives_is_still_read(read):
    assert read("{\n  # sizes\n  'x': [1e-3, 2,],\n}", "space.json") == {"x": [0.001, 2]}


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("s.json", '{\n"x":\n[16 32]}', "line 3: a comma or a quote is missing in `16 32`"),
        ("s.json", '{"x": 1\n"y": 2}', "line 2"),
        ("s.json", '{"x": ["a"\n"b"]}', "line 2: not valid JSON"),
        ("s.yml", "a:\n\tb: 1", "line 2: has a tab"),
        ("s.yml", "a: 1\nb:\xa02\nc: 3", "line 2: has a no-break space"),
        ("s.yml", "a: [1\nb: 2", "line 2"),
        ("s.yml", "a: !!python/object:os.system {}", "line 1"),
        ("s.yml", "# nothing\n", "is empty"),
        ("s.yml", "a: \0", "is not a text file"),
        ("s.yml", "a: &a [*a]", "alias"),
        ("s.yml", "a: " + "[" * 100_000, "nested deeper"),
        ("s.json", "[" * 100_000, "nested deeper"),
        ("s.json", "[" * (MAX_DEPTH + 1) + "]" * (MAX_DEPTH + 1), "nested deeper"),
        (
            "s.yml",
            "- &0 []\n" + "".join(f"- &{n + 1} [*{n}]\n" for n in range(99)),
            "nested deeper",
        ),
        ("s.yml", "- &0 x\n" + "".join(f"- &{n + 1} [*{n}, *{n}]\n" for n in range(40)), "aliases"),
        ("s.yml", "#" * (MAX_BYTES + 1), "over the limit"),
    ],
    ids=lambda value: value[:20],
)
def test_a_broken_file_is_one_line_with_the_cause(read, name, text, cause):
    with pytest.raises(InputError) as error:
        read(text, name)
    [line] = str(error.value).splitlines()
    assert name in line
    assert cause in line


def test_doubtful_yaml_draws_warnings(read):
    findings = Findings("space.yml")
    assert read("a: &a {k: [16 32]}\nb: 1\nb: {<<: *a}", findings=findings)["b"] == {"k": ["16 32"]}
    assert [text in " ".join(findings.warnings) for text in ("comma", "twice")] == [True, True]


documents = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text("abcé :#-"),
    lambda inner: st.lists(inner) | st.dictionaries(st.text("abc", min_size=1), inner),
    max_leaves=12,
)


@given(st.lists(documents, max_size=3))
def test_what_json_and_yaml_write_reads_back(read, document):
    assert read(json.dumps(document), "space.json") == document
    assert read(yaml.safe_dump(document)) == document


@given(st.text("ab1_e. \t\n:-[]{},&*!'\"#<?", max_size=25), st.sampled_from(["s.json", "s.yml"]))
def test_any_text_is_read_or_refused_by_name(read, text, name):
    message = name
    try:
        read(text, name, is_config=True)
    except InputError as error:
        message = str(error)
    assert name in message
