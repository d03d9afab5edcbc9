"""Recognises secrets, and keeps them and other hidden values out of all text that we write.

A secret is a value under one of a few fixed names, or a credential in a URL or a connection
string. One that is typed or found in a file is moved to an environment variable, which jobs
inherit and a stored config refers to. `launcher.config.hidden` decides which other values
from the environment are hidden.
"""

import json
import logging
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import cache, lru_cache
from itertools import count
from typing import Any
from urllib.parse import quote, unquote

from launcher.masking import Masks, is_common, is_number

#: A key or a variable holds a secret if its name is `token`, or ends in one of these.
NAMES = (
    *("password", "passwd", "passphrase", "secret", "credentials", "authorization"),
    *("api_key", "access_key", "secret_key", "private_key"),
    *("api_token", "access_token", "auth_token", "session_token", "hf_token", "hub_token"),
)
#: Besides those names, these mark a credential in a URL's query, and in a connection string.
_IN_QUERIES = (
    *("sig", "signature", "key", "policy", "hmac", "awsaccesskeyid"),
    *("x-amz-signature", "x-amz-credential", "x-amz-security-token"),
    *("x-goog-signature", "x-goog-credential"),
)
_IN_CONNECTION_STRINGS = ("pwd", "accountkey", "sharedaccesssignature")
#: The prefix of the variables that hold the secrets which were typed or found in a file.
PREFIX = "LAUNCHER_SECRET_"
#: The default for such a variable, where a job can do without the secret.
ABSENT = "-"
MASK = "***"

_ENDINGS = tuple(name.replace("_", "") for name in NAMES)
_URL = re.compile(r"(?<=\w)://(?:(?P<user>[^/\s'\"]+)@)?(?P<path>[^\s?'\"]*)(?P<query>[^\s'\"]*)")
_QUERY_FIELD = re.compile(r"[?&]([^=&]+)=([^&#,\]]+)")
_CONNECTION_FIELD = re.compile(r"(?<![^;\s])(\w+)=(\{[^}]*\}|'[^']*'|[^;\s]+)")
#: A quoted value in Hydra's grammar for overrides.
QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_DEFAULT = re.compile(rf"\$\{{oc\.env:\s*['\"]?(\w+)['\"]?\s*,\s*({QUOTED}|[^${{}}]+)\}}")
_INTERPOLATION = re.compile(r"(?<!\\)\$\{[^{}]*\}")
_BLANK = "\0"
_SEVERAL = re.compile(r"(choice\(|\[)(.*)([)\]])", re.DOTALL)
_ITEM = re.compile(rf"{QUOTED}|(?:\$\{{.*?\}}+|\\.|[^,\s])(?:\$\{{.*?\}}+|\\.|[^,])*", re.DOTALL)
_MAPPING_ITEM = re.compile(rf"(?<!\$)([{{,]\s*([\w.-]+)\s*:\s*)({QUOTED}|[^,{{}}\[\]]+)(?=[,}}])")

Span = tuple[int, int]

#: The variable that holds each secret which this process has moved to the environment.
known: dict[str, str] = {}
#: What is shown in place of each hidden value that this process has met.
masks: dict[str, str] = {}
#: The keys that hold a secret because one with a secret's name refers to them: `token: ${mine}`.
_referred_to: set[str] = set()


@cache
def is_secret_name(key: str) -> bool:
    """Return whether a dotted key, or the name of a variable, marks a secret."""
    *parents, name = re.sub(r"[_-]", "", key).lower().split(".")
    is_inside = not {"credentials", "secrets"}.isdisjoint(parents)
    return is_inside or name == "token" or name.endswith(_ENDINGS) or key.startswith(PREFIX)


def is_secret(key: str, value: str) -> bool:
    """Return whether all of the value is a secret, unlike token=true or credentials=id.json."""
    if key.startswith(PREFIX):
        return True
    if not is_secret_name(key) or value.lower() in ("", "???", "null", "true", "false", ABSENT):
        return False
    is_token_id = key.rpartition(".")[2] == "token" and value.isdecimal() and len(value) < 7
    return not (is_token_id or os.path.exists(value))


def found_in(key: str, text: str) -> list[str]:
    """Return the secrets that are written out in a key's value."""
    return [text[start:end] for start, end in _spans(key, text)]


def hide(key: str, text: str) -> str:
    """Move the secrets in a key's value to the environment, and return it with references."""
    return _replace(text, _spans(key, text), lambda secret: _reference(key, secret))


def hide_referred_to(key: str, secret: str) -> str:
    """Move a value to the environment that is a secret only because a secret's key refers to it."""
    _referred_to.add(key)
    hidden = _reference(key, secret)
    hide_in_argv()
    return hidden


def hide_in_argv() -> None:
    """Take the secrets out of `sys.argv`, which trackers record."""
    sys.argv[1:] = map(redact_override, sys.argv[1:])


def _reference(key: str, secret: str) -> str:
    """Move a secret to the environment, and return the interpolation that gives it."""
    secret = secret.replace("\\${", "${")
    if secret not in known:
        stem = PREFIX + re.sub(r"\W+", "_", key, flags=re.ASCII).upper()
        names = (f"{stem}_{number}" if number > 1 else stem for number in count(1))
        known[secret] = next(name for name in names if name not in known.values())
        mask(secret, known[secret])
    os.environ[known[secret]] = secret
    # A resume doesn't read the starting weights, and so must work without their secret.
    default = f",{ABSENT}" if key == "weights" else ""
    return f"${{oc.env:{known[secret]}{default}}}"


def without_secrets(key: str, value: Any) -> Any:
    """Return the value with a fixed mask in place of each secret, for a comparison."""
    if isinstance(value, dict):
        return {name: without_secrets(f"{key}.{name}", item) for name, item in value.items()}
    if isinstance(value, list):
        return [without_secrets(key, item) for item in value]
    if is_secret(key, str(value)):
        return MASK
    if isinstance(value, str):
        return _replace(value, _spans(key, value), lambda _: MASK)
    return value


def mask(value: str, variable: str | None = None) -> None:
    """From now on, hide this value in messages, also in the forms in which libraries print it."""
    parts = found_in("", value)
    credentials = [value] if value in known else parts
    parts += [each.partition(":")[2] for each in credentials]  # the password of name:password
    for url in _URL.finditer(value):  # an HTTP client's errors give the path without the host
        path = url["path"].partition("/")[2]
        parts += [each for each in (path + url["query"], path) if not is_common(each)]
    parts += [line.strip() for line in value.splitlines()]
    forms = {value: f"${{oc.env:{variable}}}" if variable else MASK}
    for part in (value, *parts):
        escaped = (repr(part)[1:-1], json.dumps(part)[1:-1], quote(part, "", errors="replace"))
        for form in (part, unquote(part), *escaped):
            forms.setdefault(form, MASK)
    for form, shown in forms.items():
        # A small number or a separator can't be told from those that every log is full of.
        is_everywhere = (is_number(form) and len(form) < 6) or not re.search(r"\w", form)
        if not (is_everywhere or "\n" in form):
            masks.setdefault(form, shown)


def redact(text: str) -> str:
    """Return a message without the hidden values, and without the credentials of any URL."""
    if masks:
        text = _compiled(tuple(masks.items())).apply(text)
    if "://" in text:
        text = _replace(text, _in_urls(_blanked(text)), lambda _: MASK)
    return text


def redact_override(override: str) -> str:
    """Return an override that means the same, with a reference in place of each secret."""
    typed_key, equals, text = override.partition("=")
    key = typed_key.lstrip("+~-").removeprefix("hydra.sweeper.params.")
    if not equals:
        return hide("argument", override) if "://" in override else override
    if text.startswith(("{", "[{")):
        text = _MAPPING_ITEM.sub(lambda x: x[1] + _hide_typed(f"{key}.{x[2]}", x[3]), text)
    elif several := _SEVERAL.fullmatch(text):
        text = several[1] + _ITEM.sub(lambda x: _hide_typed(key, x[0]), several[2]) + several[3]
    else:
        text = _ITEM.sub(lambda x: _hide_typed(key, x[0]), text)
    for secret in sorted(known, key=len, reverse=True):
        if not is_common(secret) and secret in text:
            text = text.replace(secret, _reference(key, secret))
    return f"{typed_key}={text}"


def redact_record(record: logging.LogRecord) -> bool:
    """Redact a log record in place, as a filter for a logging handler."""
    if record.exc_info and not record.exc_text:
        record.exc_text = redact(logging.Formatter().formatException(record.exc_info))
    record.msg, record.args = redact(record.getMessage()), None
    return True


@lru_cache(maxsize=1)
def _compiled(replacements: tuple[tuple[str, str], ...]) -> Masks:
    return Masks(dict(replacements))


def _hide_typed(key: str, text: str) -> str:
    """Return one value of the command line, which may be in quotes, with its secrets hidden."""
    mark = text[0] if re.fullmatch(QUOTED, text, re.DOTALL) else ""
    value = text[1:-1].replace(f"\\{mark}", mark) if mark else text.replace("\\,", ",")
    hidden = _reference(key, value) if key in _referred_to and value in known else hide(key, value)
    if hidden == value:
        return text
    return mark + hidden.replace(mark, f"\\{mark}") + mark if mark else hidden


def _replace(text: str, spans: Iterable[Span], replacement: Callable[[str], str]) -> str:
    pieces, position = [], 0
    for start, end in spans:
        pieces += [text[position:start], replacement(text[start:end])]
        position = end
    return "".join(pieces) + text[position:]


def _spans(key: str, text: str) -> list[Span]:
    """Return where the secrets are written out in a key's value, in order."""
    blanked = _blanked(text)
    if _BLANK not in blanked and is_secret(key, text):
        found = [(0, len(text))]
    elif "://" in text or "=" in text or "oc.env" in text:
        found = [*_in_urls(blanked), *_in_connection_string(blanked), *_in_defaults(key, text)]
    else:
        return []
    spans: list[Span] = []
    for start, end in sorted(found):
        if not spans or start >= spans[-1][1]:
            spans.append((start, end))
    return spans


def _blanked(text: str) -> str:
    """Return text of the same length, in which no pattern matches inside an interpolation."""
    while _INTERPOLATION.search(text):  # again for each level of nesting
        text = _INTERPOLATION.sub(lambda match: _BLANK * len(match[0]), text)
    return text


def _in_urls(text: str) -> Iterator[Span]:
    for url in _URL.finditer(text):
        user, colon, password = (url["user"] or "").partition(":")
        # Over HTTP, a name without a password is a token. In ssh://git@host it is just a name.
        is_token = bool(user) and text.endswith(("http", "https"), 0, url.start())
        if (colon or is_token) and _BLANK not in url["user"]:
            yield url.span("user")
        elif password and _BLANK not in password:
            yield url.end("user") - len(password), url.end("user")
        for field in _QUERY_FIELD.finditer(text, *url.span("query")):
            is_named = field[1].lower() in _IN_QUERIES or is_secret_name(field[1])
            if is_named and _BLANK not in field[2]:
                yield field.span(2)


def _in_connection_string(text: str) -> Iterator[Span]:
    for field in _CONNECTION_FIELD.finditer(text):
        name = "password" if field[1].lower() in _IN_CONNECTION_STRINGS else field[1]
        if _BLANK not in field[2] and is_secret(name, field[2]):
            yield field.span(2)


def _in_defaults(key: str, text: str) -> Iterator[Span]:
    """Yield the secrets that are written out as a default, as in ${oc.env:API_KEY,default}."""
    for match in _DEFAULT.finditer(text):
        variable, default, offset = match[1], match[2], match.start(2)
        if variable.startswith(PREFIX):
            continue
        if default[0] in "'\"":
            default, offset = default[1:-1], offset + 1
        for start, end in _spans(variable if is_secret_name(variable) else key, default):
            yield offset + start, offset + end
