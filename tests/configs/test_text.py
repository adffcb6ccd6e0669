import codecs

import numpy as np
import pytest
from helpers import same_bits
from praxis import pax_fiddle

from paxclip import configs

TEXT = "".join(f"Paragraph {i}, café.\n{'word ' * (i % 9)}end.\n\n" for i in range(60))
ENGLISH = "He said “thank you” to the people who were there, and then went home with his mother."
RUSSIAN = "Сегодня хорошая погода, и мы идём гулять в парк. Завтра будет дождь."
JAPANESE = "今日は、晴れです。明日は雨が降るでしょう。"


def source(files=(), **fields):
    fields = {"batch_size": 8, "is_training": True, "sequence_length": 48} | fields
    return pax_fiddle.build(pax_fiddle.Config(configs.TextInput, text_files=files, **fields))


def write(folder, data):
    path = folder / f"{len(list(folder.iterdir()))}.txt"
    path.write_bytes(data)
    return str(path)


def paragraphs(path):
    """The distinct documents that training and evaluation draw from a file of a few."""
    found = set()
    for is_training in (True, False):
        rows = source([path], is_training=is_training, batch_size=64, sequence_length=128)
        found |= {bytes(row[row > 0].tolist()).decode() for row in rows.get_next().labels}
    return found


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace("\n", " \n").encode(),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
        TEXT.encode("utf-16-le"),
        TEXT.encode("utf-16-be"),
        TEXT.encode("utf-32"),
        codecs.BOM_UTF32_BE + TEXT.encode("utf-32-be"),
        TEXT.replace("\n", "\r\r\n").encode(),
        TEXT.replace("\n", "\r\n").encode() + b"\x1a",
    ],
    ids=range(12),
)
def test_a_file_trains_like_its_clean_twin(tmp_path, data):
    clean, twin = (source([write(tmp_path, each)]) for each in (TEXT.encode(), data))
    same_bits(twin.get_next(), clean.get_next())


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("é", "utf-8"),
        ("今天天气很好。", "utf-8"),
        ("# coding: cp1252\nprice = '5 €'", "utf-8"),
        ('<meta charset="utf-16">', "utf-8"),
        ("\x1b[31mfailed\x1b(B\x1b[m ✗", "utf-8"),
        ("BMW baut Autos in München.", "utf-8-sig"),
        (ENGLISH, "cp1252"),
        (RUSSIAN, "cp1251"),
        ("今天天气很好。我们去公园散步，明天会下雨。", "gbk"),  # noqa: RUF001
        (JAPANESE, "shift_jis"),
        (JAPANESE, "iso2022_jp"),
        ("Привет, мир. Как дела?", "utf-16-le"),
        ("今天天气很好。", "utf-16"),
    ],
    ids=range(13),
)
def test_short_files_keep_their_characters(tmp_path, text, encoding):
    assert paragraphs(write(tmp_path, f"{text}\n\nend".encode(encoding))) == {text, "end"}


def test_one_accent_after_megabytes_of_ascii(tmp_path):
    plain = "plain words " * 10 + "end"
    path = write(tmp_path, (f"{plain}\n\n" * 25_000 + "café").encode())
    assert paragraphs(path) == {plain, "café"}


@pytest.mark.parametrize("blank", [" ", "\t", "\r"], ids=["spaces", "tabs", "returns"])
def test_a_run_of_millions_of_blanks_reads(tmp_path, blank):
    # A quadratic reader needs hours for the first run, which no newline follows.
    run = blank * 4_000_000
    path = write(tmp_path, f"a\n\n{run}b{run}\n\n\nc".encode())
    assert paragraphs(path) == {"a", "b", "c"}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (codecs.BOM_UTF8 + b" \r\n", "is empty"),
        (bytes(range(128)), "not like text"),
        (b"plain words " * 50 + b"\0", "name a text file"),
        (np.arange(500, dtype=np.int16).tobytes(), "name a text file"),
        (b"\x89PNG\r\n\x1a\n", "looks like image/png"),
        (RUSSIAN.encode() * 3 + b"\xe9" + RUSSIAN.encode(), "may be UTF-8 with a stray byte"),
        ("“It costs €5” — déjà vu…".encode("cp1252"), "is unclear"),
    ],
    ids=range(8),
)
def test_bad_files_get_one_line(tmp_path, data, message):
    path = write(tmp_path, data)
    with pytest.raises(ValueError, match=message) as raised:
        source([path])
    line = str(raised.value).partition("\n\nFiddle context")[0]
    assert path in line
    assert "\n" not in line


def test_one_short_paragraph_is_refused(tmp_path):
    with pytest.raises(ValueError, match="give two or more"):
        source([write(tmp_path, b"one line")])


def test_batches_depend_on_seed_step_and_host_alone():
    first, second = source(input_random_seed=1), source(input_random_seed=1)
    first.get_next()
    second.set_state(first.get_state())
    whole = first.get_next()
    same_bits(second.get_next(), whole)
    hosts = [
        source(input_random_seed=1, batch_size=4, num_infeed_hosts=2, infeed_host_index=index)
        for index in range(2)
    ]
    same_bits(np.concatenate([[h.get_next(), h.get_next()][1].ids for h in hosts]), whole.ids)
    assert (source(input_random_seed=2).get_next().ids != source().get_next().ids).any()


def test_rows_are_padded_and_shifted():
    batch = source(sequence_length=128, batch_size=32).get_next()
    assert len(set(batch.weights.sum(1))) > 5
    assert (batch.ids[:, 1:] == batch.labels[:, :-1]).all()
    assert (batch.weights == (batch.labels > 0)).all()


def test_held_out_documents_are_never_trained_on(tmp_path):
    files = [write(tmp_path, TEXT.encode())]
    training = {row.tobytes() for row in source(files, batch_size=4000).get_next().labels}
    evaluation = source(files, is_training=False, reset_for_eval=True)
    held_out = {row.tobytes() for row in evaluation.get_next().labels if row.any()}
    assert held_out
    assert not held_out & training
    with pytest.raises(StopIteration):
        evaluation.get_next()


def test_a_position_that_is_cut_short_is_refused():
    source = pax_fiddle.build(pax_fiddle.Config(configs.TextInput, name="text", batch_size=1))
    source._set_state_internal(b"25")  # The first release wrote this.
    with pytest.raises(ValueError, match="which is no position"):
        source._set_state_internal(source._get_state_internal()[:-1])
