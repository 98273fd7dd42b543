"""Protobuf's text format, to a tree of blocks with line numbers.

`text_format.Parse` needs a schema, and no one schema fits all forks.
"""

import re
from collections.abc import Iterator

from google.protobuf import text_encoding, text_format

from convchain.errors import ConvchainError
from convchain.importers.caffe.message import Message, Scalar
from convchain.ir import Origin

MAX_NESTING = 100

_CLOSERS = {"{": "}", "<": ">"}
_QUOTES = ("'", '"')
_ESCAPE = r"""\\(?![4-7][0-7]{2}|u[dD][89a-fA-F])(?:[abfnrtv\\'"0-7]|x[0-9a-fA-F]|u[0-9a-fA-F]{4})"""
_STRING = re.compile(rf"""(['"])(?:(?!\1)[^\\]|{_ESCAPE})*+\1""")


def parse(text: str, file: str) -> Message:
    return _Parser(text, file).block("the net", closer="", depth=0)


class _Parser:
    def __init__(self, text: str, file: str) -> None:
        self.file = file
        self.line = 0  # of the current token, since the tokenizer reads no further ahead
        self.tokens = text_format.Tokenizer(self._counted(text))

    def block(self, name: str, closer: str, depth: int) -> Message:
        """Reads fields up to `closer`, which at the top is the empty token that ends the file."""
        if depth > MAX_NESTING:
            raise self._error(f"blocks are nested more than {MAX_NESTING} deep, which is the limit.")
        message, tokens = Message(name, Origin("", self.file, self.line if depth else None)), self.tokens
        if depth:
            tokens.NextToken()
        while (key := tokens.token) != closer:
            if not key:
                raise self._error(f"the file ends inside the {name} of line {message.line}. Is a {closer} missing?")
            if not key.isidentifier():
                raise self._error(f"expected a field's name, but found {key[:40]}. Check the braces and quotes.")
            tokens.NextToken()
            if values := self._values(key, depth):
                message.fields.setdefault(key, []).extend(values)
            if tokens.token in (",", ";"):
                tokens.NextToken()
        tokens.NextToken()
        return message

    def _values(self, key: str, depth: int) -> list[Scalar | Message]:
        tokens = self.tokens
        if not tokens.TryConsume(":") and tokens.token not in ("{", "<", "["):
            raise self._error(f"expected : or {{ after {key[:40]}. Is this a prototxt? Its comments begin with #.")
        if not tokens.TryConsume("["):
            return [self._value(key, depth)]
        values: list[Scalar | Message] = []
        while not tokens.TryConsume("]"):
            if values and not tokens.TryConsume(","):
                raise self._error(f"expected , or ] in the list of {key}.")
            values.append(self._value(key, depth))
        return values

    def _value(self, key: str, depth: int) -> Scalar | Message:
        tokens, line = self.tokens, self.line
        if tokens.token in _CLOSERS:
            return self.block(key, _CLOSERS[tokens.token], depth + 1)
        if tokens.token.startswith(_QUOTES):
            return Scalar(b"".join(self._strings(key)), line)
        token = ("-" if tokens.TryConsume("-") else "") + tokens.token
        if not token or not (token[-1].isalnum() or token[-1] in "._"):
            raise self._error(f"{key} needs a value, but {token or 'the end of the file'} follows.")
        tokens.NextToken()
        return Scalar(token, line)

    def _strings(self, key: str) -> Iterator[bytes]:
        """Adjacent strings are one. The tokenizer alone would let through escapes that Caffe rejects."""
        while (token := self.tokens.token).startswith(_QUOTES):
            if not _STRING.fullmatch(token):
                raise self._error(f"the string of {key} lacks its closing quote, or has a \\ that should be doubled.")
            yield text_encoding.CUnescape(token[1:-1])
            self.tokens.NextToken()

    def _counted(self, text: str) -> Iterator[str]:
        for line in text.split("\n"):
            self.line += 1
            yield line

    def _error(self, problem: str) -> ConvchainError:
        return ConvchainError(f"{self.file}, line {self.line}: {problem}")
