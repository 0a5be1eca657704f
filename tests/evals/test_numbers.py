"""A right number is right however it is typeset, and a wrong one stays wrong."""

from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from alambique.task.matching import MATCHES
from alambique.task.numbers import final_number


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (r"So the total is \boxed{8{,}400}.", "8400"),
        (r"$\boxed{\$8,\!400}$ after 3 days", "8400"),
        (r"\boxed{8\,400 \text{ km}^2}", "#### 8,400"),
        ("O total é R$ 8.400,00.", "8400"),
        ("São 8,4 mil reais", "8400"),
        ("The area is 12 m2", "12"),
        ("**-$5**", "-5"),
        (r"\boxed{\dfrac{3}{4}}", "0.75"),
        (r"\boxed{x = -\frac12}", "-0,5"),
        ("Sobra 1½ xícara", "3/2"),
        (r"\boxed{1.2 \times 10^{3}}", "1200"),
        (r"\boxed{45^\circ}", "45"),
        (r"\(25\%\)", "25"),
    ],
)
def test_typesetting_does_not_change_a_number(reply, expected):
    assert MATCHES["number"](reply, expected)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [(r"\boxed{8{,}400}", "400"), (r"\frac{3}{4}", "4"), ("-5", "5"), ("12 m^2", "2"), ("1/0", "0"), ("none", "0")],
)
def test_a_part_of_a_number_is_not_that_number(reply, expected):
    assert not MATCHES["number"](reply, expected)


@given(st.integers(-(10**12), 10**12), st.sampled_from([",", ".", "{,}", r"\,", "\u202f"]), st.integers(0, 3))
def test_any_grouping_of_thousands_reads_back(number, separator, form):
    grouped = f"{number:,}".replace(",", separator)
    written = (f"#### {grouped}", rf"\boxed{{{grouped}}} em 2 dias", f"Dá {grouped} €.", rf"\({grouped}\text{{ kg}}\)")
    assert Fraction(number) in final_number(written[form])


@given(st.text(r"0123456789.,/{}\ $%-e^#boxedfrac", max_size=40))
def test_no_reply_raises(reply):
    assert all(isinstance(value, Fraction) for value in final_number(reply))
