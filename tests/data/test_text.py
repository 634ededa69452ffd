import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.data.text import decode, read_blocks
from orchestrator.errors import InputError
from orchestrator.storage.paths import StoragePath

ENCODINGS = st.sampled_from(["utf-8", "utf-16", "utf-16-be", "gb18030"])
TEXTS = st.text("a\r\né猫😀", max_size=12)


@pytest.fixture
def saved(tmp_path):
    def saved(content):
        (tmp_path / "a.txt").write_bytes(content)
        return StoragePath.of(tmp_path / "a.txt")

    return saved


def decoded(file, encoding, size=5, translate_newlines=True, needs_bom=True):
    pieces = decode(file, encoding, size, "", translate_newlines=translate_newlines, needs_bom=needs_bom)
    return "".join(text for text, _ in pieces)


@settings(max_examples=50)
@given(TEXTS, ENCODINGS, st.integers(2, 9), st.booleans())
def test_wherever_a_file_is_cut_its_text_is_what_open_reads(saved, text, encoding, size, translate):
    file = saved(text.encode(encoding))
    with file.local.open(encoding=encoding, newline=None if translate else "") as whole:
        assert decoded(file, encoding, size, translate) == whole.read()


@settings(max_examples=50)
@given(TEXTS, ENCODINGS, st.integers(2, 9))
def test_blocks_are_whole_numbered_lines(saved, text, encoding, size):
    blocks = read_blocks(saved(text.encode(encoding)), encoding, size)
    lines = [pair for block in blocks for pair in enumerate(block.content.splitlines(keepends=True), block.line)]
    assert lines == list(enumerate(map(str.encode, io.StringIO(text, newline="")), 1))


@pytest.mark.parametrize("size", [3, 1000])
@pytest.mark.parametrize(("encoding", "bad"), [("utf-8", b"\xe9 "), ("utf-8", b"\xe7\x8c"), ("utf-16-le", b"\x00\xdc")])
def test_a_bad_byte_is_named_by_its_line(saved, size, encoding, bad):
    with pytest.raises(InputError, match=rf"a\.txt:4: .*{encoding.upper()}"):
        decoded(saved("a\r\nb\rĊ\n".encode(encoding) + bad), encoding, size, translate_newlines=False)


def test_utf_16_without_a_byte_order_mark_is_little_endian_or_refused(saved):
    file = saved("a猫".encode("utf-16-le"))
    assert decoded(file, "utf-16", needs_bom=False) == "a猫"
    with pytest.raises(InputError, match="BOM"):
        decoded(file, "utf-16")


def test_an_endless_line_is_refused_before_it_is_all_held(saved, monkeypatch):
    monkeypatch.setattr("orchestrator.data.text.MAX_ROW_BYTES", 100)
    with pytest.raises(InputError, match=r"a\.txt:2: .*longer"):
        list(read_blocks(saved(b"a\n" + b"b" * 500), "utf-8", 50))
