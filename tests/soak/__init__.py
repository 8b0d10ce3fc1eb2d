"""The fault-injection soak test. Run it with `PYTHONPATH=tests python -m soak.main`."""
