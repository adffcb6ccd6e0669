"""Reading text files, and cutting them into documents."""

import pathlib
import re
import zlib
from collections.abc import Sequence
from pydoc_data import topics

import chardet

# No text holds these, and the model takes the byte 0 for padding.
_CONTROL = re.compile(r"[\x00-\x06\x0e-\x19\x1c-\x1f]")
# Each lookbehind lets a match start only where a run starts, which keeps the search linear.
_RETURNS_AND_NEWLINE = re.compile(r"(?<!\r)\r+\n")
_TRAILING_BLANKS = re.compile(r"(?<![ \t])[ \t]+$", flags=re.MULTILINE)
_HELD_OUT_SHARE = 20


def read_text(path: str) -> str:
    """A file's text, without a byte-order mark and with `\\n` at the ends of lines."""
    try:
        data = pathlib.Path(path).read_bytes()
    except OSError as error:
        raise ValueError(f"Cannot read {path!r} ({error.strerror}): name a text file.") from None
    guess = chardet.detect(data, max_bytes=len(data) + 1, compat_names=False)
    encoding, fix = guess["encoding"], "name a text file, or save this one as UTF-8"
    if encoding is None:
        raise ValueError(
            f"{path!r} looks like {guess['mime_type']} and not like text: {fix} with a byte-order "
            "mark."
        )
    if data and guess["confidence"] < chardet.MINIMUM_THRESHOLD:
        raise ValueError(
            f"The encoding of {path!r} is unclear. The best guess is {encoding}, at a confidence "
            f"of {guess['confidence']:.0%}, so it may be UTF-8 with a stray byte: {fix}."
        )
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path!r} is not all {encoding} (see byte {error.start}): {fix}."
        ) from None
    if control := _CONTROL.search(text):
        raise ValueError(f"{path!r} is binary (it holds the character {control[0]!r}): {fix}.")
    # Files that were joined carry marks in the middle, and old DOS files end in Ctrl-Z.
    text = text.replace("\ufeff", "").rstrip("\x1a")
    text = _RETURNS_AND_NEWLINE.sub("\n", text).replace("\r", "\n")
    if not text.strip():
        raise ValueError(f"{path!r} is empty: name a file that holds some text.")
    return text


def documents(paths: Sequence[str], max_bytes: int) -> list[bytes]:
    """The files' paragraphs, cut to length. Without files, those of Python's help topics."""
    texts = [read_text(path) for path in paths] or [
        text for _, text in sorted(topics.topics.items())
    ]
    lines = (_TRAILING_BLANKS.sub("", text) for text in texts)
    paragraphs = (part.strip().encode() for text in lines for part in re.split(r"\n{2,}", text))
    return [
        paragraph[start : start + max_bytes]
        for paragraph in paragraphs
        for start in range(0, len(paragraph), max_bytes)
    ]


def split(all_documents: Sequence[bytes]) -> tuple[list[bytes], list[bytes]]:
    """Documents to train on, and about one in twenty to hold out. No text is in both."""
    distinct = sorted(set(all_documents), key=lambda document: (zlib.crc32(document), document))
    if len(distinct) < 2:
        raise ValueError(
            "The text is one short paragraph, so none can be held out: give two or more."
        )
    held_out = distinct[: max(len(distinct) // _HELD_OUT_SHARE, 1)]
    hidden = set(held_out)
    return [document for document in all_documents if document not in hidden], held_out
