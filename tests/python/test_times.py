import pytest

import attnd


def test_the_table_is_in_milliseconds():
    times = [attnd.StageTimes(0, 0, 0, kernel, 0, 0, 0) for kernel in (0.001, 0.002, 0.006)]
    rows = [row.split() for row in attnd.format_times(times).splitlines()]
    assert rows[0][-3:] == ["mean", "p50", "p99"]
    assert rows[4] == ["kernel", "3.000", "2.000", "5.920"]


def test_there_is_no_table_of_nothing():
    with pytest.raises(ValueError, match="no times"):
        attnd.format_times([])
