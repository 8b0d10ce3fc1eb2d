"""The parts of a serving engine's adapter that import no engine."""
