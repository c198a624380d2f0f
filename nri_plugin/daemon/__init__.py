"""The process: it wires the other packages together, and feeds the engine."""
