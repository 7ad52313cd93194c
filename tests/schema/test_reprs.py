import pytest

from fibench.schema import Trace, Workload
from fibench.schema.units import duration, figure
from tests.support.synthetic import H100, definition, solution, trace, workload


def test_records_fit_on_a_line():
    assert repr(definition()) == "<Definition scale: (x) -> y>"
    assert str(solution("a")) == "<Solution a by ann: scale in python>"
    assert repr(Workload(**workload(8))) == "<Workload w8: n=8>"
    failure = Trace(**trace("a", 8, None, reason="out_of_memory", log="x" * 10_000))
    assert repr(failure) == f"<Trace a at n=8: RUNTIME_ERROR on {H100}, out_of_memory>"


def test_a_pass_shows_units_and_flags_noise():
    line = trace("a", 8, 0.0125)
    line["evaluation"]["performance"]["measurements"]["latency_ms"]["stable"] = False
    assert repr(Trace(**line)).endswith("latency 12.5 µs (noisy), 8,000x the reference>")


@pytest.mark.parametrize(
    ("ms", "text"), [(0.0021, "2.10 µs"), (0.09999, "100 µs"), (31, "31.0 ms"), (1500, "1.50 s")]
)
def test_durations(ms, text):
    assert duration(ms) == text


def test_a_figure_has_three_digits_and_no_bare_point():
    values = (None, 0.0012345, 1.5, 99.9, 99.97, 1234.4)
    assert list(map(figure, values)) == ["-", "0.00123", "1.50", "99.9", "100", "1,234"]
