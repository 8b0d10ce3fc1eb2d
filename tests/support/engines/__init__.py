"""Models and engine processes for the tests of the engine adapters."""
