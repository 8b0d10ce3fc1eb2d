"""A short soak run that injects each kind of fault at least once."""

from soak.events import EVENT_WEIGHTS
from soak.main import run_soak


def test_no_fault_loses_data_or_leaks_resources():
    soak = run_soak(event_count=sum(EVENT_WEIGHTS.values()), seed=1)
    assert set(soak.event_counts) == {event.__name__ for event in EVENT_WEIGHTS}
    for name, sources in soak.loaded_sources.items():
        assert {"host", "peer"} <= sources, name
    totals = soak.sum_counters()
    assert all(
        totals[name] > 0
        for name in ("steps", "hit_tokens", "checked_rows", "abandoned_steps", "acquired_pages")
    )
