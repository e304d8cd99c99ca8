import tomllib
import tracemalloc
from pathlib import Path
from typing import Annotated

import pytest
from pydantic import BaseModel, ConfigDict, Field

from flower_secure.errors import FileError
from flower_secure.files.parsing import parse, read_toml


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("x = 1\n" + "a." * 20_000 + "a = 1", "line 2: put a name"),
        ("[" + " 'a' .\t\"b\"." * 5_000 + "a]", "line 1: put a name"),
        ('x = """\n#\\""""\ny = {' + "a." * 20_000 + "a = 1}", "line 3: put a name"),
        ("x = '''#''''\n" + "a." * 20_000 + "a = 1", "line 2: put a name"),
        ("[[x]]\n" * 100_001, "more than 200,000 keys"),
        ("x = " + "[" * 9 + "]" * 9, "'x' has lists or tables more than 8 deep"),
        ("x = " + "[" * 5_000 + "]" * 5_000, "more than 8 deep"),
        ("x = " + "9" * 5_000, "more than 30 digits"),
        ("x = [-1" + "0" * 30 + "]", "'x' has a whole number of more than 30 digits"),
        ("x = 0x" + "f" * 5_000, "'x' has a whole number"),
        ('[t]\nx = "\\u0000"', "'x' has a NUL"),
        ("x = 1\ny", "not valid TOML"),
        ("#" * 2**20 + "\n", "over 1,048,576 bytes"),
        ("x = '\udcff'", "not UTF-8"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_a_file_past_a_limit_is_refused_in_little_memory(tmp_path, text, cause):
    (path := tmp_path / "a.toml").write_bytes(text.encode(errors="surrogateescape"))
    tracemalloc.start()
    try:
        with pytest.raises(FileError, match=f"a.toml.*{cause}"):
            read_toml(path)
        assert tracemalloc.get_traced_memory()[1] < 8e6
    finally:
        tracemalloc.stop()


def test_dots_in_texts_comments_and_numbers_are_no_key():
    text = "\n".join(
        [
            '"1.2.3.4.5" = "1.2.\\".3.4.5" # it\'s a.b.c.d.e',
            "a.b.c = ['\\', 'a.b.c.d.e', 1.5, 2.5, 3.5, 4.5]",
            'long = """\n"a.b.c.d.e""""',
            "raw = '''\n'a.b.c.d.e'''",
        ]
    )
    assert read_toml(Path("a"), text="\ufeff" + text.replace("\n", "\r")) == tomllib.loads(text)


class Inner(BaseModel, extra="forbid"):
    size: int = 1


class Part(BaseModel):
    model_config = ConfigDict(extra="forbid", title="part")
    name: str
    ends: tuple[float, float] = (0, 1)


class Whole(BaseModel, extra="forbid"):
    colour: Annotated[int | bool, Field(description="a number or a flag")] = 0
    inner: Inner | None = None
    parts: tuple[Part, ...] = ()
    lists: dict[str, list[int]] = {}


@pytest.mark.parametrize(
    ("text", "sentence"),
    [
        ("Color = 1", "there is no key 'Color': did you mean 'colour'?"),
        ("size = 1", "there is no key 'size': it belongs under [inner]"),
        ("inner.colour = 1", "there is no key 'inner.colour': it belongs above [inner]"),
        ("colour = 'secret'", "the key 'colour' is wrong: it must be a number or a flag"),
        ("inner.size = 'secret'", "the key 'inner.size' is wrong: it must be a whole number"),
        ("inner = 1", "the key 'inner' is wrong: it must be a table"),
        ("lists.a = 1", "the key 'lists.a' is wrong: it must be a list"),
        ("parts = [1]", "the key 'parts' is wrong: it must be a table"),
        ("[[parts]]", "part 1: the key 'name' is missing"),
        (
            "[[parts]]\nname = 'a'\nends = [1]",
            "part 'a': the key 'ends' is wrong: it has too few values",
        ),
        (
            "[[parts]]\nname = 'a'\ncolour = 1",
            "part 'a': there is no key 'colour': it belongs above the first [[parts]]",
        ),
    ],
)
def test_a_fault_is_one_sentence_without_the_value(text, sentence):
    with pytest.raises(FileError) as caught:
        parse(Whole, tomllib.loads(text), "a.toml")
    assert str(caught.value) == f"a.toml: {sentence}"
