from itertools import combinations

import pytest

from alambique.errors import InputError
from alambique.release.versions import check_version

PRE_RELEASES = ["alpha", "alpha.1", "alpha.beta", "beta", "beta.2", "beta.11", "rc.1"]  # the standard's own example
ASCENDING = ["0.0.9", "0.1.0", "0.9.0", "0.10.0", *(f"1.0.0-{label}" for label in PRE_RELEASES), "1.0.0"]


def test_a_leading_v_is_dropped():
    assert check_version("v1.2.3-rc.1+build.5") == "1.2.3-rc.1+build.5"


@pytest.mark.parametrize("text", ["", "1.2", "1.2.3.4", "01.2.3", "1.2.3-01", "1.2.3-", "1.2.3\n", "vv1.2.3", "١.2.3"])
def test_other_spellings_are_refused(text):
    with pytest.raises(InputError, match="not a semantic version"):
        check_version(text)


def test_the_lowest_version_follows_the_standard_order():
    for lower, higher in combinations(ASCENDING, 2):
        assert check_version(higher, lowest=lower) == check_version(higher, lowest=f"{higher}+build") == higher
        with pytest.raises(InputError, match="below"):
            check_version(lower, lowest=higher)
