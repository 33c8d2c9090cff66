"""Every expression in the tables of docs/coming-from-acl.md gives an independent answer."""

import re

import numpy as np
import pytest
from support import acl_answers as acl
from support.commands import ROOT
from support.operators import assert_close, assert_within_one_step
from support.pages import run_python

import tilework as tw

PAGE = ROOT / "docs" / "coming-from-acl.md"
TABLES = {
    section.splitlines()[0]: {
        name: re.findall("`(.*?)`", cell.replace(r"\|", "|"))
        for name, cell in re.findall(r"^\| ([^`|]+) \| (`.*) \|$", section, re.MULTILINE)
    }
    for section in PAGE.read_text().split("\n### ")[1:]
}


@pytest.fixture(scope="module")
def answers():
    return acl.answers()


def test_every_answer_has_a_row(answers):
    assert [name for rows in TABLES.values() for name in rows] == list(answers)


@pytest.mark.parametrize("table", TABLES)
def test_equivalents(device, answers, table):
    operands = {name: tw.tensor(array, device=device) for name, array in acl.PLAIN.items()}
    operands |= {
        k: tw.tensor(codes, device=device, quant=acl.QUANT) for k, codes in acl.CODES.items()
    }
    cases = [
        case
        for name, codes in TABLES[table].items()
        for case in zip(codes, answers[name], strict=True)
    ]

    def evaluate(*traced):
        names = run_python(PAGE) | acl.CONSTANTS | dict(zip(operands, traced, strict=True))
        return [eval(code, names) for code, _ in cases]

    results = tw.compile(evaluate, device=device)(*operands.values())
    for got, (code, want) in zip(results, cases, strict=True):
        print(code)
        if got.quant:
            assert_within_one_step(got, want, acl.QUANT, "int8")
        elif got.dtype.kind == "f":
            assert_close(got, want)
        else:
            assert got.numpy().tolist() == np.asarray(want).tolist()
