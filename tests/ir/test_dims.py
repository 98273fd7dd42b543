import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from convchain.ir.bounds import bounds, unproved
from convchain.ir.dims import ceil_div, exact_quotient, parse_dim, substitute, symbol, symbols_in

H, W = symbol("h"), symbol("w")
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)


def _combined(children):
    """Formulas are functions of two extents, which may be numbers or symbols."""
    binary = st.tuples(st.sampled_from([operator.add, operator.sub, operator.mul]), children, children)
    return st.one_of(
        binary.map(lambda t: lambda h, w: t[0](t[1](h, w), t[2](h, w))),
        st.tuples(children, st.integers(1, 12)).map(lambda t: lambda h, w: t[0](h, w) // t[1]),
    )


constants = st.integers(-9, 9).map(lambda number: lambda h, w: number)
formulas = st.recursive(st.sampled_from([lambda h, w: h, lambda h, w: w]) | constants, _combined, max_leaves=8)


@seeded
@given(formulas, st.integers(1, 500), st.integers(1, 500))
def test_the_canonical_form_keeps_the_value(formula, h, w):
    assert substitute(formula(H, W), {"h": h, "w": w}) == formula(h, w)


@seeded
@given(formulas)
def test_text_reads_back(formula):
    assert parse_dim(str(formula(H, W))) == formula(H, W)


@seeded
@given(formulas, st.sampled_from([3, H, 2 * W + 1, H // 2, H * W]))
def test_a_product_divides_exactly(formula, factor):
    assert exact_quotient(formula(H, W) * factor, factor) == formula(H, W)


@seeded
@given(formulas, st.integers(1, 40) | st.integers(1, 10**6), st.integers(1, 40))
def test_bounds_hold_at_every_size(formula, h, w):
    least, most = bounds(formula(H, W))
    assert least <= formula(h, w) <= most
    assert all(substitute(dim, {"h": h, "w": w}) > 0 for dim in unproved([formula(H, W)])) == (formula(h, w) > 0)


def test_what_bounds_can_prove():
    assert bounds(H - H // 4 * 4) == (0, 3)
    assert bounds(H // 2 - H)[1] == -1
    assert bounds(H // 20_000)[1] == float("inf")
    assert unproved([H * W, H // 2, (H - 3) // 4, H - W]) == [H - 6, H - W]


def test_equal_extents_are_proved_equal():
    assert ceil_div(ceil_div(H, 2), 2) == ceil_div(H, 4)
    assert (H + 2 - 3) // 1 + 1 == H
    assert (4 * H + 2) // 2 == 2 * H + 1
    assert 2 * (H // 2) != H
    assert type(H - H + 3) is int


def test_a_remainder_gives_no_quotient():
    assert [exact_quotient(*pair) for pair in ((H, 2), (H, W), (H + 1, H), (H, 0))] == [None] * 4


def test_symbols_are_found_inside_quotients():
    assert symbols_in([3, (H + 1) // 2 * 5]) == {"h"}


@pytest.mark.parametrize("text", ["h / 2", "print(1)", "1.5", "h.w", ""])
def test_other_text_is_not_evaluated(text):
    with pytest.raises(SyntaxError):
        parse_dim(text)
