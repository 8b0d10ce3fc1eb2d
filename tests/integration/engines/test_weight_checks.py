"""Tests the detection of weight changes, and its schedule, without an engine."""

import threading

import pytest

from kvkeep._adapters.weight_verifier import WeightVerifier
from support.arrays import needs_gpu

torch = pytest.importorskip("torch")

from kvkeep._adapters.weight_monitor import WeightMonitor  # noqa: E402

on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


class Model(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        # On a GPU, `large` has both projected rows and remainder bytes.
        self.large = torch.nn.Linear(1001, 300, device=device, dtype=torch.bfloat16)
        with torch.inference_mode():
            self.norm = torch.nn.LayerNorm(7, device=device)

    def load_weights(self):
        return "loaded"


def flip_bit(parameter, offset):
    """Writes `parameter` without incrementing its version counter."""
    with torch.inference_mode():
        parameter.data.view(-1).view(torch.uint8)[offset] ^= 1


@on_each_device
def test_monitor_reports_each_kind_of_change_once(device):
    target, draft = Model(device), Model(device)
    monitor = WeightMonitor([target, draft])
    changes = [
        lambda: flip_bit(target.large.weight, 123_457),
        lambda: flip_bit(target.large.weight, -1),
        lambda: flip_bit(draft.norm.bias, 5),
        lambda: setattr(target.large.bias, "data", target.large.bias.data + 1),
        lambda: target.large.weight.detach().neg_().neg_(),
        lambda: target.norm.register_forward_hook(print),
        lambda: setattr(target.norm, "forward", print),
        lambda: setattr(target, "large", draft.large),
        target.load_weights,
    ]
    assert not monitor.detect_change()
    for change in changes:
        change()
        assert [monitor.detect_change(), monitor.detect_change()] == [True, False]
    assert target.load_weights() == "loaded"


@needs_gpu
def test_monitor_reads_weights_after_queued_steps():
    model = Model("cuda")
    monitor = WeightMonitor([model])
    flip_bit(model.large.weight, 0)
    assert monitor.detect_change()

    def write_on_side_stream():
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)
            flip_bit(model.large.weight, 1000)

    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(2_000_000_000)  # The delay simulates a step that the write interrupts.
        writer = threading.Thread(target=write_on_side_stream)
        writer.start()
        writer.join()
        assert monitor.detect_change()


class FakeEngine:
    """A verifier with a fake clock, on which a check takes 1 second."""

    def __init__(self):
        self.time = self.check_count = self.change_count = 0
        self.is_modified = False
        self.verifier = WeightVerifier(self.detect_change, self.count_change, lambda: self.time)

    def detect_change(self):
        self.time += 1
        self.check_count += 1
        was_modified, self.is_modified = self.is_modified, False
        return was_modified

    def count_change(self):
        self.change_count += 1

    def run_step(self, force=False):
        """Returns the number of steps whose blocks cannot be published yet."""
        step = self.verifier.begin_step()
        self.time += 1
        return step - self.verifier.verify_steps(step, force)


def test_unexposed_weights_are_never_checked():
    engine = FakeEngine()
    engine.verifier.record_request()
    assert {engine.run_step(force=i % 2) for i in range(500)} == {0}
    assert engine.check_count == 0


def test_exposure_waits_for_running_steps_and_checks_before_next_step():
    engine = FakeEngine()
    engine.run_step()
    engine.verifier.expose_weights()
    assert engine.check_count == 1
    engine.is_modified = True
    engine.verifier.begin_step()
    assert engine.change_count == 1


def test_request_is_checked_before_its_first_step():
    engine = FakeEngine()
    engine.verifier.expose_weights()
    engine.run_step()
    engine.is_modified = True
    engine.verifier.record_request()
    assert engine.run_step() == 1
    assert (engine.check_count, engine.change_count) == (2, 1)


def test_publication_waits_for_periodic_or_forced_check():
    engine = FakeEngine()
    engine.verifier.expose_weights()
    assert [engine.run_step() for _ in range(400)] == [*range(1, 200), 0] * 2
    assert (engine.check_count, engine.change_count) == (3, 0)
    engine.is_modified = True
    assert (engine.run_step(), engine.change_count) == (1, 0)
    assert (engine.run_step(force=True), engine.change_count) == (0, 1)
