"""A short run of the soak command."""

import pytest

from tests.soak import soak
from tests.support.engines import Layout


@pytest.mark.slow
@pytest.mark.parametrize("layout, separate_disks", [(Layout(2, 2), False), (Layout(2, 3), True)], ids=str)
def test_every_resume_after_a_kill_equals_the_replay(layout, separate_disks):
    counts = soak(6, seed=1, layout=layout, separate_disks=separate_disks)
    assert sum(count for what, count in counts.items() if what.startswith("resumed")) == 6
