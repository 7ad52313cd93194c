import pytest

from fibench.analysis import load_traces, plots
from fibench.errors import FibenchError
from tests.support.synthetic import B200, trace, write_dataset


@pytest.fixture
def traces(tmp_path):
    lines = [trace("base", n, ms) for n, ms in ((1, 4), (100, 8), (10, 6), (1000, 10))]
    lines += [trace("<i>new", n, ms) for n, ms in ((1, 1), (10, 3), (100, None))]
    return load_traces(write_dataset(tmp_path, [*lines, trace("base", 1, 1, hardware=B200)]))


@pytest.fixture
def on_h100(traces):
    return traces[traces["hardware"] != B200]


def test_time_against_an_axis(on_h100):
    base, new = plots.time_against(on_h100, "n").data
    assert (base.x, base.y) == ((1, 10, 100, 1000), (4000, 6000, 8000, 10_000))
    assert (new.name, new.x) == ("&lt;i&gt;new", (1, 10))


def test_the_roofline_bends_where_bandwidth_meets_arithmetic(on_h100):
    base, _, roof = plots.roofline(on_h100, plots.Peaks(tflops=200, terabytes_per_s=2)).data
    assert (base.x[-1], base.y[-1]) == (1000, 100)
    assert list(zip(roof.x, roof.y, strict=True)) == [(0.5, 1), (100, 200), (2000, 200)]
    assert "3.35 TB/s" in plots.roofline(on_h100).data[-1].name


def test_failed_and_skipped_workloads_are_above_no_speedup(on_h100):
    (new,) = plots.speedup_share(on_h100, "base").data
    assert list(zip(new.x, new.y, strict=True))[1:] == [(2, 0.5), (4, 0.25), (4, 0)]
    assert [line.y[0] for line in plots.speedup_share(on_h100).data] == [1, 0.5]


def test_what_cannot_be_drawn_is_explained(traces, on_h100):
    with pytest.raises(FibenchError, match=r"one definition, hardware and clock(?s:.*)B200"):
        plots.time_against(traces)
    with pytest.raises(FibenchError, match="no axis 'batch'; use one of n"):
        plots.time_against(on_h100, "batch")
    with pytest.raises(FibenchError, match="`cost` hook"):
        plots.roofline(on_h100.drop(columns="flops"))
    with pytest.raises(FibenchError, match="no current, passing result"):
        plots.speedup_share(traces[:0])
