"""The result of one check."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum


class Verdict(StrEnum):
    OK = "ok"
    WARN = "warn"
    FAIL = "fail"


@dataclass(frozen=True, slots=True)
class Finding:
    verdict: Verdict
    detail: str
    fix: str = ""
    """What to do about it. Indented lines are to be pasted, and so are never wrapped."""


def ok(detail: str) -> Finding:
    return Finding(Verdict.OK, detail)


def warn(detail: str, fix: str = "") -> Finding:
    return Finding(Verdict.WARN, detail, fix)


def fail(detail: str, fix: str = "") -> Finding:
    return Finding(Verdict.FAIL, detail, fix)
