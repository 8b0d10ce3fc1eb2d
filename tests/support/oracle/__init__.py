"""Reference models that the tests compare pools and attention results with."""
