"""A short run of the soak command."""

import pytest

from tests.soak import soak
from tests.support.engines import Layout


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout, separate_disks, background",
    [(Layout(2, 2), False, False), (Layout(2, 3), True, False), (Layout(2, 2), False, True)],
    ids=str,
)
def test_every_resume_after_a_kill_equals_the_replay(layout, separate_disks, background):
    counts = soak(6, seed=1, layout=layout, separate_disks=separate_disks, options={"async_save": background})
    assert sum(count for what, count in counts.items() if what.startswith("resumed")) == 6
